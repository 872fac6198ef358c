"""The size of the report of a million steps, and the time until Chromium has drawn it.

python benchmarks/report.py

The journal is made up, with more noise than most runs have, since noise is what takes room.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from training import trainer

from glassrun._core.journal import ENTRY, write_entries
from glassrun.debug._report.page import report_page

STEPS = 1_000_000

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    run = trainer(Path(folder, "run"), steps=1).run()
    rng, entries = np.random.default_rng(0), np.zeros(STEPS, ENTRY)
    entries["step"], entries["applied"] = np.arange(STEPS) + 1, 1
    entries["loss"] = (1 + 50 / entries["step"] ** 0.3) * rng.lognormal(0, 0.05, STEPS)
    entries["loss"][100_000::100_000] = 17.4
    entries["gradient_norm"] = rng.lognormal(0, 0.5, STEPS)
    entries["rate"] = 1e-3 * np.cos(np.linspace(0, np.pi / 2, STEPS))
    write_entries(run.path, entries, after=0)
    (path := Path(folder, "report.html")).write_text(report_page(run, quick=True), "utf-8")
    browser, times = playwright.chromium.launch(executable_path=shutil.which("chromium")), []
    for _ in range(3):
        (page := browser.new_page()).goto(path.as_uri())
        times.append(int(page.wait_for_selector("body[data-drawn]").get_attribute("data-drawn")))
        page.close()
    print(f"journal: {(run.path / 'journal.bin').stat().st_size / STEPS:.0f} bytes a step")
    print(f"report: {path.stat().st_size / 1e6:.2f} MB, drawn in {statistics.median(times)} ms")
