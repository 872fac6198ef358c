"""Shuffled records at sizes and distances that `records_read.py` leaves out.

python benchmarks/records_large.py [GIGABYTES]

First 3 KB images from 5 GB, in the page cache and out of it, against tf.data and against a small
file. A cold rate is that of a whole epoch, from an empty cache. "huge" reads a tenth of one as if
the file were too large for the cache. Then batches of 32 from 32 shards behind an S3 server on
loopback that waits 30 ms.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from records_read import BATCH, FEATURES, READERS, examples, records_per_second

from glassrun.records import Records, RecordWriter, _ahead

LATENCY, SHARDS = 0.03, 32


def write(folder, gigabytes):
    with RecordWriter(folder / "small", FEATURES["images"]) as writer:
        for example in examples("images"):
            writer.write(example)
    content = (folder / "small").read_bytes()
    with (folder / "large").open("wb") as file:
        for _ in range(round(gigabytes * 1e9 / len(content))):
            file.write(content)
        os.fsync(file.fileno())
    Records(folder / "large")  # Makes the index.


def cold_rate(reader, path, is_huge):
    """With the batches, whose memory is then measured."""
    if is_huge:
        os.environ["GLASSRUN_MAPPED_BYTES"], _ahead._room_in_cache = "0", lambda: 0
    records = Records(path, FEATURES["images"])
    ours = records.batches(BATCH, epochs=None)
    batches = ours if reader == "glassrun" else READERS[reader]("images", path)
    with Path(path).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, count = time.perf_counter(), len(records) // BATCH // (10 if is_huge else 1)
    for _ in itertools.islice(batches, count):
        pass
    return batches, count * BATCH / (time.perf_counter() - start)


def read(reader, path, cache):
    """In a process of its own. Warm, it first reads as many records as the file has."""
    if cache == "warm":
        batches = READERS[reader]("images", path)
        for _ in range(len(Records(path)) // BATCH if reader == "glassrun" else 1):
            next(batches)
        rate = records_per_second(batches)
    else:
        batches, rate = cold_rate(reader, path, cache == "huge")
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(rate, sum(int(status[name].split()[0]) for name in ("RssAnon", "VmPTE")) >> 10)


def from_disk(folder):
    def measured(reader, name, cache="warm"):
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        command = [sys.executable, __file__, "read", reader, folder / name, cache]
        rate, megabytes = subprocess.check_output(command, env=environment).split()
        print(f"{reader}, {name}, {cache}: {float(rate):,.0f} a second, {int(megabytes)} MB held")
        return float(rate)

    small, large = measured("glassrun", "small"), measured("glassrun", "large")
    peer = measured("tf.data", "large")
    print(f"ratios: {large / peer:.1f} times tf.data, {large / small:.2f} of the small file's rate")
    cold, huge = measured("glassrun", "large", "cold"), measured("glassrun", "large", "huge")
    peer = measured("tf.data", "large", "cold")
    print(f"ratios: {cold / peer:.1f} times tf.data when cold, and {huge / peer:.1f} when huge")


def serve(path):
    """Every key holds the same bytes. moto would spend more on a request than the delay is."""
    from aiohttp import web

    content = Path(path).read_bytes()

    async def answer(request):
        await asyncio.sleep(LATENCY)
        part = content[request.http_range]
        return web.Response(body=part, status=206 if "Range" in request.headers else 200)

    async def start():
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()

    asyncio.run(start())


def from_bucket(folder):
    with RecordWriter(folder / "shard", FEATURES["images"]) as writer:
        for example, _ in zip(examples("images"), range(100), strict=False):
            writer.write(example)
    command = [sys.executable, __file__, "serve", folder / "shard"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            options = {"key": "dummy", "secret": "dummy", "endpoint_url": url}
            options["client_kwargs"] = {"region_name": "us-east-1"}
            shards = [f"s3://data/shard-{number}" for number in range(SHARDS)]
            records, times = Records(shards, FEATURES["images"], storage_options=options), []
            for turn in range(20):
                start = time.perf_counter()
                records.batch(np.arange(SHARDS) * 100 + turn)
                times.append(time.perf_counter() - start)
            start = time.perf_counter()
            for number in range(SHARDS):
                records[number * 100 + 50]
            singly, together = time.perf_counter() - start, float(np.median(times))
        finally:
            server.kill()
    print(f"bucket: {together:.3f} s, one at a time {singly:.2f} s, ratio {singly / together:.1f}")


if __name__ == "__main__":
    if sys.argv[1:2] in (["read"], ["serve"]):
        {"read": read, "serve": serve}[sys.argv[1]](*sys.argv[2:])
    elif sys.platform != "linux":
        print("Skipped: it needs Linux, to empty the page cache and to read memory.")
    else:
        with tempfile.TemporaryDirectory() as name:
            os.environ |= {"GLASSRUN_CACHE": name, "no_proxy": "127.0.0.1"}
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
            from_bucket(Path(name))
            write(Path(name), float(sys.argv[1]) if sys.argv[1:] else 5)
            from_disk(Path(name))
