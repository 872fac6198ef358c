"""The server's page, in a browser."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html import unescape

import numpy as np
import pandas as pd
import pytest
import uvicorn
from fastapi.responses import HTMLResponse
from quick_runs import train

import glassrun
from glassrun._serving.serve import app
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.sources import task_of

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium."),
    pytest.mark.filterwarnings("ignore:TensorBoard will show no graph"),
]
# Uses the page from a low frame around it, and prints what the steps return.
DRIVER = """<iframe src="/" height="200"></iframe><pre></pre><script type="module">
const found = async (selector) => {
  while (!frames[0].document.querySelector(selector)) await new Promise((go) => setTimeout(go, 20));
  return frames[0].document.querySelector(selector);
};
await found("#request:not(:empty)");
const all = (selector) => [...frames[0].document.querySelectorAll(selector)];
const text = (selector) => all(selector).map((one) => one.textContent).join("|");
const fields = all("#fields input, #fields textarea");
const type = (field, value) => {
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
};
const ask = async () => {
  all("#predict button")[0].click();
  const working = text("#working");
  const { top } = (await found("#result tr, #error:not(:empty)")).getBoundingClientRect();
  const marked = fields.findIndex((one) => one.ariaInvalid === "true");
  const [error, result] = [text("#error"), text("#result th, #result td")];
  return { working, marked, error, result, seen: top > -20 && top < 200 };
};
document.querySelector("pre").textContent = JSON.stringify(await (async () => { STEPS })());
</script>"""


@contextmanager
def used(run, steps, folder):
    answers = answers_of(run.load(), task_of(run), 1)
    about = {"model": "m", "step": 1, "run": "cars", "predicts": "sold"}
    served = app.create_app(answers, Batcher(answers, 64), about)
    served.get("/driver")(lambda: HTMLResponse(DRIVER.replace("STEPS", steps)))
    server = uvicorn.Server(uvicorn.Config(served, log_level="error"))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        *("--virtual-time-budget=20000", f"--user-data-dir={folder / 'profile'}"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/driver"
        thread.submit(server.run, [listener])
        try:
            page = subprocess.run(["chromium", *flags, url], capture_output=True, text=True).stdout
            yield json.loads(unescape(re.search("<pre>(.*?)</pre>", page, re.DOTALL)[1]))
        finally:
            server.should_exit = True


def test_a_form_is_filled_and_its_example_runs_in_a_shell(tmp_path):
    towns = ["A'Coruña $HOME", *(f"town {chr(97 + n)}" for n in range(25))]
    rows = [
        (
            1 + n % 3,
            f"{n % 40},125",
            towns[n % 26],
            f"the car was seen on day {n}",
            ["no", "<i>yes"][n % 3 == 0],
        )
        for n in range(182)
    ]
    frame = pd.DataFrame(rows, columns=["<b>doors", "litres", "town", "note", "sold"])
    frame.to_csv(tmp_path / "a.csv", index=False)
    problem = glassrun.TableProblem(source=tmp_path / "a.csv", label="sold", decimal=",")
    run = train(tmp_path, problem, "table_net", steps=40, learning_rate=0.02)
    steps = """
      const start = { title: text("h1, #about"), labels: text("label bdi") };
      start.request = text("#request");
      start.fields = fields.map((one) => [one.localName, one.value, one.list?.options.length ?? 0]);
      const first = await ask();
      type(fields[0], "1");
      const stale = text("#result");
      const second = await ask();
      type(fields[1], "many");
      const wrong = await ask();
      frames[0].fetch = () => Promise.reject(new TypeError("Failed to fetch"));
      return { start, first, stale, second, wrong, stopped: await ask() };
    """
    with used(run, steps, tmp_path) as seen:
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        printed = subprocess.check_output(["bash", "-c", seen["start"]["request"]], env=environment)
    assert seen["start"]["title"].startswith("cars|It predicts sold.")
    assert seen["start"]["labels"] == "<b>doors|litres|town|note"
    doors, litres, town, note = seen["start"]["fields"]
    assert (doors[1], litres[1][-4:], town[1:], note[0]) == (
        "2",
        ",125",
        [towns[0], 26],
        "textarea",
    )
    (result,) = json.loads(printed)["results"]
    assert "unseen" not in result and seen["first"]["working"] and seen["first"]["seen"]
    name, chance = seen["first"]["result"].split("|")[1:4:2]
    assert (name, float(chance)) == (
        result["class"],
        pytest.approx(result["probability"], abs=1e-5),
    )
    assert seen["stale"] == "" and seen["second"]["result"].startswith("class|<i>yes|")
    wrong = seen["wrong"]
    assert (wrong["error"], wrong["marked"], wrong["result"]) == (
        "litres: 'many' is not a number.",
        1,
        "",
    )
    assert "server does not answer" in seen["stopped"]["error"]


@pytest.mark.parametrize(
    ("shape", "steps", "message"),
    [
        ((3,), 'type(fields[0], "1 2 3");', "x: write it as a list in square brackets"),
        (
            (8, 8, 3),
            """const chosen = new DataTransfer();
            chosen.items.add(new File(["[main]\\nkey=1"], "a.ini"));
            fields[0].files = chosen.files;""",
            "a.ini is not a picture",
        ),
    ],
    ids=["array", "picture"],
)
def test_a_wrong_array_or_file_is_told_in_plain_words(tmp_path, shape, steps, message):
    x = np.random.default_rng(0).integers(256, size=(20, *shape)).astype("uint8")
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(20) % 2)
    run = train(tmp_path, glassrun.ArraysProblem(source=tmp_path / "a.npz"), "linear", steps=1)
    with used(run, f"{steps} return await ask();", tmp_path) as seen:
        assert seen["error"].startswith(message) and seen["marked"] == 0
