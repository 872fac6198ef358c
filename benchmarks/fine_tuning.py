"""Answer tokens a second, and peak memory, of LoRA tuning under glassrun and TRL's SFTTrainer.

python benchmarks/fine_tuning.py E2E/trainset.csv.gz [--model NAME] [--steps 13] [--only A,B]

Each runs in a process of its own on the CPU, in float32 unless you give --bfloat16, with rank 16 on
every linear layer but the output, and on the same token ids, about 8 examples a step. The first 3
steps are not timed. "trl" has TRL's defaults. Its tuned variants turn off activation checkpointing
and the model's dropout, and have malloc keep freed memory, all as glassrun does. The last column
is the untuned model's loss on the first 8 examples. The rate per CPU second suits a busy machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from glassrun._util.allocator import keep_freed_memory

UNTIMED, BATCH, RANK = 3, 8, 16
TUNED = {"gradient_checkpointing": False}
TRL = {
    "trl": {},
    "trl-padded": TUNED,
    "trl-by-length": TUNED | {"train_sampling_strategy": "group_by_length"},
    "trl-padding-free": TUNED | {"padding_free": True, "max_length": None},
    "trl-packed": TUNED | {"packing": True, "max_length": 256, "per_device_train_batch_size": 2},
}


class Meter:
    def __init__(self):
        self.marks = []

    def step_ended(self, tokens):
        self.marks.append((tokens, time.perf_counter(), time.process_time()))

    def figures(self, loss):
        tokens = sum(mark[0] for mark in self.marks[UNTIMED:])
        (_, *start), (_, *end) = self.marks[UNTIMED - 1], self.marks[-1]
        rates = [tokens / (b - a) for a, b in zip(start, end, strict=True)]
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return {"rate": rates[0], "cpu_rate": rates[1], "megabytes": megabytes, "loss": loss}


def under_glassrun(options, folder, meter):
    """Through the command's own path. Returns the untuned model's loss on the first examples."""
    import torch

    import glassrun
    from glassrun._experiments.assembly import trainer_by_name

    precision = "bfloat16" if options.bfloat16 else "float32"
    hparams = {"train_steps": options.steps, "precision": precision, "lora_rank": RANK}
    trainer = trainer_by_name(
        folder / "run",
        model="pretrained_chat",
        hparams=hparams | {"batch_size": BATCH},
        data_dir=folder / "data",
        device="cpu",
        eval_every=0,
        save_frozen=False,
    )
    first = next(glassrun.InputReader(trainer.data.source, batch_size=BATCH).once())
    with torch.no_grad():
        loss = float(trainer.recipe.loss(trainer.recipe.build(), first)["loss"].compute())
    for step in trainer.iterate():
        meter.step_ended(int((step.batch["targets"] >= 0).sum()))
    return loss


def under_trl(options, folder, meter):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = json.loads((folder / "examples.json").read_text())
    settings = {"per_device_train_batch_size": BATCH, **TRL[options.job]}
    config = transformers.AutoConfig.from_pretrained(options.model)
    for name in config.to_dict() if TRL[options.job] else ():
        if name.endswith(("dropout", "pdrop")):
            setattr(config, name, 0.0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer = trl.SFTTrainer(
        load(options.model, config=config, dtype=torch.float32),
        trl.SFTConfig(
            folder / options.job,
            max_steps=options.steps,
            use_cpu=True,
            bf16=options.bfloat16,
            completion_only_loss=True,
            report_to="none",
            **settings,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    loss = None
    if not settings.get("packing"):  # Its rows would hold other examples.
        first = trainer.data_collator([trainer.train_dataset[n] for n in range(BATCH)])
        with torch.no_grad():
            loss = float(trainer.compute_loss(trainer.model.eval(), first))
    counts, take_step = [], trainer.training_step

    def counted(model, inputs, *more):
        counts.append(int((inputs["labels"] >= 0).sum()))
        return take_step(model, inputs, *more)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            meter.step_ended(counts.pop())

    trainer.training_step = counted
    trainer.add_callback(Timing)
    trainer.train()
    return loss


def make_data(options, folder):
    import glassrun

    # The file is in no order. TRL groups by length among 50 batches at a time.
    lines = [*glassrun.read_lines(options.source)][: BATCH * max(200, 2 * options.steps)]
    (source := folder / "pairs.csv").write_text("\n".join(lines), encoding="utf-8")
    given = {"source": source, "prompt": "mr", "answer": "ref", "pretrained": options.model}
    records, rows = glassrun.datagen("chats", folder / "data", **given)["train"], []
    for record in map(records.__getitem__, range(len(records))):
        end = record["trained"].nonzero()[0][-1] + 1
        ids, trained = (record[name][:end].tolist() for name in ("tokens", "trained"))
        rows.append({"input_ids": ids, "completion_mask": trained})
    (folder / "examples.json").write_text(json.dumps(rows))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=13)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--only", default=",".join(["glassrun", *TRL]))
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job == "data":
        return make_data(options, options.folder)
    if options.job:
        if options.job != "trl":
            keep_freed_memory()
        train, meter = under_glassrun if options.job == "glassrun" else under_trl, Meter()
        return print(json.dumps(meter.figures(train(options, options.folder, meter))))

    def job(name):
        command = [sys.executable, *sys.argv, "--job", name, "--folder", folder]
        done = subprocess.run(command, capture_output=True, text=True)
        return sys.exit(done.stderr) if done.returncode else done.stdout

    with tempfile.TemporaryDirectory() as folder:
        job("data")
        print(f"{'':18}{'tokens/s':>10}{'per CPU s':>11}{'peak MB':>9}{'first loss':>12}")
        found = {}
        for name in options.only.split(","):
            one = found[name] = json.loads(job(name).splitlines()[-1])
            loss = "" if one["loss"] is None else f"{one['loss']:.6f}"
            rates = f"{one['rate']:10.1f}{one['cpu_rate']:11.1f}"
            print(f"{name:18}{rates}{one['megabytes']:9.0f}{loss:>12}", flush=True)
    if {"glassrun", "trl"} <= found.keys():
        own, default = found.pop("glassrun")["rate"], found["trl"]["rate"]
        best = max(one["rate"] for one in found.values())
        print(f"{own / default:.2f} times TRL's default rate, and {own / best:.2f} times its best")
    return None


if __name__ == "__main__":
    main()
