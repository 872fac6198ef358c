"""What `glassrun.debug.check` costs, against the time and the memory of training.

python benchmarks/check.py DATA_DIR    # with cifar10 and lmptb_10k in it; without, the rest only

Each measurement has a process of its own, with one thread. Times are CPU seconds after the
imports, and memory is the process's peak.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

STEPS = 10


def small(run_dir, _):
    import torch
    from torch import nn

    import glassrun

    x = torch.randn(4096, 64)
    data = glassrun.InputReader({"x": x, "y": x[:, :10].argmax(1)}, batch_size=64)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    loss = glassrun.supervised(nn.CrossEntropyLoss())
    return glassrun.Trainer(model, loss, data, run_dir=run_dir, steps=1000)


def registered(problem, hparams_set):
    def trainer(run_dir, data_dir):
        from glassrun._experiments.assembly import trainer_by_name

        return trainer_by_name(run_dir, problem=problem, hparams_set=hparams_set, data_dir=data_dir)

    return trainer


def distilgpt2_with_lora(run_dir, _):
    import pydoc_data.topics

    import peft
    import torch
    import transformers

    import glassrun

    name, text = "distilbert/distilgpt2", "".join(pydoc_data.topics.topics.values())[:100_000]
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return glassrun.Trainer(
        peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True)),
        lambda model, batch: model(**batch, labels=batch["input_ids"]),
        glassrun.InputReader({"input_ids": ids.unfold(0, 64, 64)}, batch_size=4),
        run_dir=run_dir,
        steps=1000,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 2e-4),
        save_frozen=False,
    )


WITH_DATA = {
    "convnet_quick": registered("cifar10", "convnet_quick"),
    "attention_lm_quick": registered("lmptb_10k", "attention_lm_quick"),
}
PROGRAMS = {"small": small, **WITH_DATA, "distilgpt2_with_lora": distilgpt2_with_lora}


def measure(job, name, data_dir):
    import torch
    import torch._dynamo  # Any optimizer imports it.

    from glassrun.debug import check

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as run_dir:
        trainer, findings = PROGRAMS[name](run_dir, data_dir), []
        if job == "check":
            start = time.process_time()
            findings = [str(finding) for finding in check(trainer).findings]
            seconds = time.process_time() - start
        else:
            steps = trainer.iterate()
            times = [time.process_time() for _ in zip(range(STEPS + 2), steps, strict=False)]
            seconds = (times[-1] - times[1]) / STEPS
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if job == "train":
            steps.close()
    print(json.dumps([seconds, memory, findings]))


def main(data_dir="", *names):
    for name in names or PROGRAMS:
        if name in WITH_DATA and not data_dir:
            continue
        (step, trained, _), (seconds, checked, findings) = (
            json.loads(
                subprocess.run(
                    [sys.executable, __file__, "--measure", job, name, data_dir],
                    check=True,
                    stdout=subprocess.PIPE,
                ).stdout.splitlines()[-1]
            )
            for job in ("train", "check")
        )
        print(
            f"{name}: {seconds:.1f} s, the time of {seconds / step:.0f} steps, "
            f"{checked / trained:.2f} times training's memory, findings: {findings}",
            flush=True,
        )


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(*sys.argv[1:])
