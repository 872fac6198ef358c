"""Starting to train on a billion tokens beside 10 million, and tokenising in batches beside singly.

The large corpus takes 4 GB in the temporary folder. Each start is a process of its own that runs
`glassrun train` for 20 steps, with the check and an evaluation, and scores its best of two.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import glassrun

WORDS, LINE = 1000, 4000
HPARAMS = "hidden_size=32,num_hidden_layers=1,max_length=64,batch_size=1024"


@dataclass
class Noise(glassrun.Problem):
    tokens: int
    kind = glassrun.LanguageModelling()
    features = dict.fromkeys(["targets"], glassrun.Feature("int64", (None,)))

    def prepare(self, assets):
        glassrun.Vocabulary(["<pad>", "<EOS>", *map(str, range(2, WORDS))]).save(assets)

    def generate(self, split):
        rng = np.random.default_rng(len(split))
        for _ in range(self.tokens // LINE if split == "train" else 3):
            ids = rng.integers(2, WORDS, LINE)
            ids[-1] = 1
            yield {"targets": ids}


def start(data_dir):
    """Seconds of CPU, and the peak memory in MB."""
    flags = [f"--data-dir={data_dir}", f"--run-dir={data_dir}-run", f"--hparams={HPARAMS}"]
    flags += ["--model=lstm_lm", "--train-steps=20", "--eval-every=20", "--resume=restart"]
    command = [sys.executable, "-m", "glassrun", "train", *flags]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def starting(folder):
    folders = [folder / "small", folder / "large"]
    for data_dir, tokens in zip(folders, (10**7, 10**9), strict=True):
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, data_dir, str(tokens)], check=True)
    small, large = np.min([[start(one) for one in folders] for _ in range(2)], axis=0)
    for title, (seconds, megabytes) in (("10 million", small), ("A billion", large)):
        print(f"{title} tokens: {seconds:.1f} s of CPU, {megabytes:.0f} MB")
    print("A billion take {:.2f} of the time and {:.2f} of the memory".format(*(large / small)))


def tokenising():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(20_000)]
    lines = [" ".join(words[n] for n in row) for row in rng.zipf(1.2, (40_000, 20)) % len(words)]
    vocabulary, found = glassrun.Vocabulary.build(lines[:5000], size=4000), []
    for encode in (lambda lines: map(vocabulary.encode, lines), vocabulary.encode_lines):
        wall, cpu = time.monotonic(), time.process_time()
        tokens = sum(map(len, encode(lines)))
        found.append((time.monotonic() - wall, time.process_time() - cpu))
    wall, cpu = np.divide(*found)
    print(
        f"Subwords in batches: {tokens / found[1][0]:,.0f} tokens/s, {wall:.1f} times line by line "
        f"by the clock, and {cpu:.1f} times by CPU time"
    )


if __name__ == "__main__":
    logging.getLogger("glassrun").setLevel("WARNING")
    if sys.argv[1:]:
        glassrun.datagen(Noise(tokens := int(sys.argv[2])), sys.argv[1])
        print(f"datagen of {tokens:,} tokens: {time.process_time():.0f} s of CPU", flush=True)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            starting(Path(scratch))
        tokenising()
