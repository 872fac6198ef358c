"""The quick text sets: their memory in bfloat16, and what decoding in int8 costs in BLEU.

python benchmarks/real_data/text_sets.py DATA [memory] [bleu]    # DATA holds ptb/ and multi30k/

Memory is the peak of `glassrun train`, as shipped and with oneDNN's own limits on its kernels.
For BLEU, `transformer_quick` trains for a third of its usual epochs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, EPOCHS = 500, 4
PROBLEMS = {"attention_lm_quick": "lmptb_10k", "transformer_quick": "translate"}
ONEDNNS_OWN = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024", "LRU_CACHE_CAPACITY": "1024"}


def glassrun(*arguments, **variables):
    """The command's output, its peak memory in GB, and its seconds."""
    command, started = [sys.executable, "-m", "glassrun", *map(str, arguments)], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return output, usage.ru_maxrss * 1024 / 1e9, time.perf_counter() - started


def train(folder, name, *flags, **variables):
    names = "--problem", PROBLEMS[name], "--hparams-set", name, "--data-dir", folder
    run = "--run-dir", folder / "run", "--resume=restart", "--eval-every=0", "--device=cpu"
    return glassrun("train", *names, *run, "--no-check", *flags, **variables)


def memory(folder):
    flags = "--train-steps", STEPS, "--hparams", "precision=bfloat16"
    for name in PROBLEMS:
        _, peak, seconds = train(folder, name, *flags)
        _, unlimited, its_seconds = train(folder, name, *flags, **ONEDNNS_OWN)
        print(
            f"{name}: {peak:.2f} GB, and {unlimited:.2f} GB with oneDNN's own limits, "
            f"in {seconds / its_seconds:.2f} of the time",
            flush=True,
        )


def bleu(folder):
    train(folder, "transformer_quick", "--hparams", f"epochs={EPOCHS}")
    scores = {}
    for precision in ("float32", "int8"):
        flags = "--split=test", "--json", "--precision", precision
        scores[precision] = json.loads(glassrun("eval", "--run-dir", folder / "run", *flags)[0])
    print("Multi30k, BLEU:", ", ".join(f"{one['bleu']:.2f} in {k}" for k, one in scores.items()))


def main(data, *jobs):
    with tempfile.TemporaryDirectory() as name:
        folder, pairs = Path(name), ("--languages=en,de", "--vocab-size=6000")
        datagen = "datagen", "--data-dir", folder, "--problem"
        glassrun(*datagen, "lmptb_10k", "--tmp-dir", Path(data, "ptb"))
        glassrun(*datagen, "translate", "--source", Path(data, "multi30k"), *pairs)
        for job in jobs or ("memory", "bleu"):
            {"memory": memory, "bleu": bleu}[job](folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
