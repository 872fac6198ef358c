"""Requests a second from 32 clients on loopback, batched and not, checked against `predict`.

    python benchmarks/serve.py [RUN_DIR TEST.csv]

With no arguments it fits a table of random rows, and serves that.
"""

import asyncio
import csv
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import glassrun

CLIENTS = 32


async def ask_all(port, rows):
    """Bare sockets, so that the clients take little of the machine."""
    answers, waiting = {}, iter(enumerate(rows))

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, row in waiting:
            body = json.dumps({"inputs": [row]}).encode()
            head = (
                f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + body)
            size = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            answers[number] = json.loads(await reader.readexactly(int(size)))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [answers[number]["results"][0] for number in range(len(rows))]


def cpu_seconds(process):
    """On Linux."""
    stat = Path(f"/proc/{process.pid}/stat")
    return sum(map(int, stat.read_text().split()[13:15])) / 100 if stat.exists() else math.nan


def measure(run_dir, rows, *flags):
    command = [sys.executable, "-m", "glassrun", "serve", "--run-dir", run_dir, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Serving"))
            port = int(ready.rpartition(":")[2])
            asyncio.run(ask_all(port, rows[:CLIENTS]))
            wall, cpu = time.monotonic(), cpu_seconds(server)
            answers = asyncio.run(ask_all(port, rows))
            return (
                answers,
                len(rows) / (time.monotonic() - wall),
                len(rows) / (cpu_seconds(server) - cpu),
            )
        finally:
            server.terminate()


def agrees(found, expected):
    if isinstance(expected, str):
        return found == expected
    return math.isclose(found, expected, rel_tol=1e-4, abs_tol=1e-6)


def main(run_dir, table):
    with Path(table).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    expected = [
        {name: values[at] for name, values in batch.items() if name != "row"}
        for batch in glassrun.predict(glassrun.Run(run_dir), table)
        for at in range(len(batch["row"]))
    ]
    rates = []
    for title, flags in (("batched", []), ("unbatched", ["--batch-size=1"])):
        answers, rate, cpu_rate = measure(run_dir, rows, *flags)
        same = sum(
            all(agrees(answer[name], value) for name, value in row.items())
            for answer, row in zip(answers, expected, strict=True)
        )
        rates.append((rate, cpu_rate))
        print(
            f"{title}: {rate:.0f} requests a second, {cpu_rate:.0f} a CPU-second of the server; "
            f"{same} of {len(rows)} equal predict"
        )
    print(
        "ratio: {:.1f} by the wall, {:.1f} by CPU".format(
            *(a / b for a, b in zip(*rates, strict=True))
        )
    )


def made_up(folder):
    rng, table = random.Random(0), Path(folder, "rows.csv")
    rows = [[*(round(rng.gauss(), 2) for _ in range(9)), rng.choice("abc")] for _ in range(3000)]
    lines = [[*"ABCDEFGHIJ", "label"], *([*row, row[0] > row[1]] for row in rows)]
    table.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return glassrun.fit(table, run_dir=Path(folder, "run"), hparams="train_steps=100").path, table


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(*(sys.argv[1:] or made_up(temporary)))
