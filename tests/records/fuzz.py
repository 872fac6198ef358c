"""Fuzzes the kernel under AddressSanitizer and UBSan: python tests/records/fuzz.py [SECONDS] [SEED]

It builds a checked copy of the package in a temporary folder, and needs Linux and gcc.
"""

import gzip
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
import zlib
from contextlib import suppress
from pathlib import Path


def build_and_restart():
    def library(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns("*.so", "*.c", "__pycache__")
        shutil.copytree(
            Path(__file__).parents[2] / "src", folder, ignore=ignored, dirs_exist_ok=True
        )
        stem = Path(folder, "glassrun/records/_compiled")
        subprocess.check_call([sys.executable, "-m", "cython", "-3", f"{stem}.pyx"])
        checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        flags = ["-shared", "-fPIC", "-g", "-O1", "-w", f"-I{sysconfig.get_path('include')}"]
        subprocess.check_call(["gcc", *checks, *flags, f"{stem}.c", "-o", f"{stem}.so"])
        environment = {
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",  # Python's own pools would hide overruns.
            "PYTHONPATH": folder,
            "FUZZ_FOLDER": folder,
        }
        return subprocess.call([sys.executable, *sys.argv], env=os.environ | environment)


def fuzz(seconds, seed, folder):
    import numpy as np
    from wire import NAMES, mutate, parsed, random_record

    from glassrun import GlassrunError
    from glassrun.records import Feature, Records, _compiled, _fallback, read_examples

    assert _compiled.__file__.startswith(str(folder))
    warnings.simplefilter("ignore")
    shapes = [(), (2,), (None,), (None, 2), (None, None)]
    dtypes = ["int64", "uint8", "float16", "float32", "bytes", "string"]
    deadline, inputs, files = time.monotonic() + seconds, 0, 0
    while time.monotonic() < deadline:
        rng = random.Random(seed := seed + 1)
        sound = [random_record(rng) for _ in range(4)]
        for attempt in range(200):
            payloads = [sound[0], mutate(rng, rng.choice(sound))]
            framed = np.frombuffer(_compiled.frame(payloads), np.uint8).copy().data  # no slack
            _compiled.scan(broken := mutate(rng, framed))
            _compiled.find_header(broken)
            parsed(_compiled, framed, payloads, tuple(NAMES[:3]))
            ours = parsed(_compiled, framed, payloads)
            if attempt < 20 and not isinstance(theirs := parsed(_fallback, framed, payloads), int):
                assert ours == theirs, f"seed {seed}: {payloads}"
            inputs += 1
        for pack in (bytes, gzip.compress, zlib.compress):
            path, data = folder / "input", pack(_compiled.frame(sound))
            path.write_bytes(mutate(rng, data) if rng.random() < 0.5 else data)
            features = {"a": Feature(rng.choice(dtypes), rng.choice(shapes))}
            with suppress(GlassrunError):
                list(read_examples(path, skip_bad=True))
            for schema in (None, features):
                with suppress(GlassrunError):
                    records = Records(path, schema, skip_bad=True)
                    records.batch(range(len(records))[::-1])
                    list(records)
            files += 1
    print(f"{inputs:,} mutated records and {files:,} files, with no fault")


if __name__ == "__main__":
    if "FUZZ_FOLDER" not in os.environ:
        sys.exit(build_and_restart())
    seconds, seed = map(int, [*sys.argv[1:], *("60", "0")[len(sys.argv) - 1 :]])
    fuzz(seconds, seed, Path(os.environ["FUZZ_FOLDER"]))
