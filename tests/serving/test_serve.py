import asyncio
import http.client
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvicorn
from fastapi.responses import HTMLResponse
from fastapi.testclient import TestClient
from PIL import Image
from quick_runs import FORMULA, TOWNS, people, train

import glassrun
from glassrun._data.tables.rows import FieldError
from glassrun._serving.serve import app
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.sources import task_of
from glassrun._util.names import find

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
ROW = {"age": 30, "town": "Rome", "income": 1.5}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return train(folder, people(folder), "linear", steps=60, learning_rate=0.1)


def client_of(run, wrap=lambda answers: answers):
    answers = answers_of(run.load(), task_of(run), 1)
    return TestClient(app.create_app(answers, Batcher(wrap(answers), 64), {"model": "m"}))


@pytest.fixture(scope="module")
def client(table):
    with client_of(table) as client:
        yield client


def test_a_real_server_equals_predict_and_finishes_its_requests_on_sigterm(
    table, spawn, cli, tmp_path
):
    rows = [{"age": n, "town": TOWNS[n % 3], "income": n / 8 if n % 5 else None} for n in range(96)]
    (tmp_path / "new.json").write_text(json.dumps(rows))
    printed = cli(
        "predict", "--run-dir", table.path, "--input", tmp_path / "new.json", "--format=jsonl"
    )
    server = spawn("-m", "glassrun", "serve", "--run-dir", table.path, "--port", 0)
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stderr.readline())[1])

    def ask(row):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/predict", json.dumps({"inputs": [row]}))
        return json.load(connection.getresponse())["results"][0]

    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(ask, rows))
    for answer, line in zip(answers, printed.stdout.splitlines(), strict=True):
        expected = json.loads(line)
        chance = pytest.approx(expected["probability"], rel=1e-5)
        assert answer == expected | {"row": 0, "probability": chance}
    assert "Cannot listen" in cli("serve", "--run-dir", table.path, "--port", port, status=1).stderr

    # The server has begun this request, and gets its body only after it has stopped listening.
    body = json.dumps({"inputs": [ROW]}).encode()
    head = (
        f"POST /predict HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", port)) as begun:
        begun.sendall(f"{head}\r\n\r\n".encode())
        assert b"100 Continue" in begun.recv(100)
        server.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            while True:
                socket.create_connection(("127.0.0.1", port)).close()
                time.sleep(0.02)
        begun.sendall(body)
        assert FORMULA.encode() in begun.makefile("rb").read()
    assert server.wait() == 0


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({"inputs": [ROW] * 70 + [ROW | {"age": "old"}]}, 422, "inputs[70].age"),
        ({"inputs": [{"age": 1, "income": 1}]}, 422, "inputs[0].town"),
        ({"inputs": [ROW | {"income": [1, 2]}]}, 422, "inputs[0].income"),
        ({"inputs": [ROW | {"income": 1e99}]}, 422, "inputs[0].income"),
        ({"inputs": [ROW | {"income": "1,234"}]}, 422, "inputs[0].income"),
        ({"inputs": [ROW, "people.csv"]}, 422, "inputs[1]"),
        ({"inputs": "people.csv"}, 422, "inputs"),
        ({"inputs": []}, 422, "inputs"),
        ([ROW], 422, "inputs"),
        ({"inputs": [ROW] * 1025}, 413, "inputs"),
        (b'{"inputs": [', 400, "body"),
        (b"", 400, "body"),
        (b"\x89PNG\r\n", 415, "body"),
    ],
)
def test_a_bad_request_is_refused_with_its_field(client, body, status, field):
    response = client.post(
        "/predict", content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert (response.status_code, response.json()["field"]) == (status, field)


def test_a_body_past_the_limit_is_refused_whether_it_says_so_or_not(client, monkeypatch):
    monkeypatch.setattr(app, "MOST_BYTES", 100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert client.post("/predict", content=content).status_code == 413


def test_an_unseen_category_is_answered_and_named(client):
    known, unseen = client.post("/predict", json={"inputs": [ROW, ROW | {"town": "Lima"}]}).json()[
        "results"
    ]
    assert ("unseen" in known, unseen["unseen"], unseen["row"]) == (False, ["town"], 1)


def test_the_documented_example_is_a_request_that_works(client):
    body = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    example = body["content"]["application/json"]["example"]
    assert example["inputs"][0].keys() == ROW.keys()
    assert client.post("/predict", json=example).status_code == 200
    assert [client.get(path).status_code for path in ("/", "/docs", "/health")] == [200] * 3
    assert "https://" not in client.get("/docs").text  # It must work without the internet.


def test_a_full_queue_refuses_at_once_and_health_still_answers(table, monkeypatch):
    monkeypatch.setattr(app, "MOST_REQUESTS", 1)
    entered, released = threading.Event(), threading.Event()

    def held(answers):
        return lambda inputs: entered.set() or (released.wait() and answers(inputs))

    with client_of(table, held) as client, ThreadPoolExecutor(1) as other:
        first = other.submit(client.post, "/predict", json={"inputs": [ROW]})
        entered.wait()
        statuses = client.post("/predict", json={"inputs": [ROW]}), client.get("/health")
        released.set()
        assert [one.status_code for one in (*statuses, first.result())] == [503, 200, 200]


def test_waiting_requests_share_a_call_and_a_bad_one_fails_alone():
    calls = []

    def double(inputs):
        calls.append(len(inputs))
        if None in inputs:
            raise FieldError(inputs.index(None), "x", "it is null.")
        return [2 * one for one in inputs]

    async def ask(requests):
        batcher = Batcher(double, 8)
        return await asyncio.gather(*map(batcher.results, requests), return_exceptions=True)

    assert asyncio.run(ask([[n, n] for n in range(6)])) == [[2 * n] * 2 for n in range(6)]
    assert calls == [8, 4]
    good, bad, also_good = asyncio.run(ask([[1], [2, None], [3]]))
    assert (good, bad.row, also_good) == ([2], 1, [6])


def test_a_picture_is_fitted_as_predict_fits_it(tmp_path):
    run = train(tmp_path, find("problem", "digits")(), "linear", steps=30)
    pixels = run.records()[0]["image"]
    Image.fromarray(pixels[..., 0]).resize((40, 32)).save(tmp_path / "digit.tga")
    with client_of(run) as client:
        for source, content in [
            (tmp_path / "digit.tga", (tmp_path / "digit.tga").read_bytes()),
            (pixels[None], json.dumps({"inputs": [pixels.tolist()]})),
        ]:
            (expected,) = glassrun.predict(run, source)
            (found,) = client.post("/predict", content=content).json()["results"]
            assert found["class"] == expected["class"][0]
            assert np.float32(found["probability"]) == expected["probability"][0]
        Image.fromarray(pixels[..., 0]).save(cut := io.BytesIO(), "PNG")
        for content in (cut.getvalue()[:60], json.dumps({"inputs": [str(tmp_path / "digit.tga")]})):
            assert client.post("/predict", content=content).status_code == 422


def test_a_model_of_text_answers_as_decode_does(cli, tmp_path):
    (tmp_path / "lines").write_text("a b c d\n" * 60)
    problem = find("problem", "text")(source=tmp_path / "lines", vocabulary="words")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "max_length": 8, "batch_size": 64}
    run = train(tmp_path, problem, "lstm_lm", steps=40, learning_rate=0.05, **sizes)
    (tmp_path / "prompts").write_text("a\nb c\n")
    expected = cli("decode", "--run-dir", run.path, "--input", tmp_path / "prompts").stdout
    with client_of(run) as client:
        results = client.post("/predict", json={"inputs": ["a", "b c"]}).json()["results"]
        assert results == [{"text": line} for line in expected.splitlines()]
        assert client.post("/predict", json={"inputs": [1]}).json()["field"] == "inputs[0]"


# Fills in the page's form from a frame around it, and copies out what the page then shows.
DRIVER = """<iframe src="/"></iframe><pre></pre><script type="module">
const found = async (selector) => {
  while (!frames[0].document.querySelector(selector)) await new Promise((go) => setTimeout(go, 20));
  return frames[0].document.querySelector(selector);
};
(await found("input[list]")).value = "Rome";
(await found("button")).click();
const shown = [await found("#fields"), (await found("td")).closest("table")];
shown.push(await found("#request"));
document.querySelector("pre").textContent = shown.map((one) => one.textContent).join("|");
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")
def test_the_page_predicts_in_a_browser_and_shows_names_as_text(tmp_path):
    problem = people(tmp_path)
    problem.source.write_text(
        problem.source.read_text().replace(FORMULA, "<i>yes").replace("age", "<b>age")
    )
    run = train(tmp_path, problem, "linear", steps=60, learning_rate=0.1)
    served = client_of(run).app
    served.get("/driver")(lambda: HTMLResponse(DRIVER))
    server = uvicorn.Server(uvicorn.Config(served, log_level="error"))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        *("--virtual-time-budget=20000", f"--user-data-dir={tmp_path / 'profile'}"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/driver"
        thread.submit(server.run, [listener])
        try:
            page = subprocess.run(["chromium", *flags, url], capture_output=True, text=True).stdout
        finally:
            server.should_exit = True
    assert "<pre>&lt;b&gt;agetownincome|class&lt;i&gt;yesprobability0.9" in page
    assert f"|POST {url.removesuffix('driver')}predict" in page


def test_an_upload_in_a_form_is_told_what_to_send(client):
    response = client.post("/predict", files={"file": b"\x89PNG"})
    assert response.status_code == 415 and "--data-binary" in response.json()["detail"]
