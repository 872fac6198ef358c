import _thread
import asyncio
import contextlib
import http.client
import io
import json
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvicorn
from fastapi.testclient import TestClient
from PIL import Image
from quick_runs import FORMULA, TOWNS, people, train

import glassrun
from glassrun._data.rows import FieldError
from glassrun._serving.serve import admission, app, connections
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
        ({"inputs": [ROW | {"income": "12 kg"}]}, 422, "inputs[0].income"),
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
    monkeypatch.setattr(admission, "MOST_BYTES", 100)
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
    assert [client.head(path).status_code for path in ("/", "/docs", "/health")] == [200] * 3
    assert "https://" not in client.get("/docs").text  # It must work without the internet.


def test_a_full_queue_refuses_at_once_and_health_says_so(table, monkeypatch):
    monkeypatch.setattr(admission, "MOST_REQUESTS", 1)
    entered, released = threading.Event(), threading.Event()

    def held(answers):
        return lambda inputs: entered.set() or (released.wait() and answers(inputs))

    with client_of(table, held) as client, ThreadPoolExecutor(1) as other:
        first = other.submit(client.post, "/predict", json={"inputs": [ROW]})
        entered.wait()
        statuses = client.post("/predict", json={"inputs": [ROW]}), client.get("/health")
        released.set()
        assert [one.status_code for one in (*statuses, first.result())] == [503, 503, 200]
        assert statuses[1].json()["status"] == "full" and client.get("/health").status_code == 200


def test_health_tells_a_broken_model_from_an_odd_request_and_sees_it_recover(table):
    broken = set()

    def fragile(answers):
        return lambda inputs: 1 / 0 if inputs[0]["age"] in broken else answers(inputs)

    with TestClient(client_of(table, fragile).app, raise_server_exceptions=False) as client:
        assert client.post("/predict", json={"inputs": [ROW]}).status_code == 200
        for ages, status in [({99}, "ok"), ({99, ROW["age"]}, "failing")]:
            broken.update(ages)
            assert client.post("/predict", json={"inputs": [ROW | {"age": 99}]}).status_code == 500
            assert client.get("/health").json()["status"] == status
        broken.clear()
        assert client.get("/health").status_code == 200


class Served:
    """A real server, whose model waits at a gate and pads each answer as its input asks."""

    def __init__(self, answers):
        self.calls, self.entered, self.gate = [], threading.Event(), threading.Event()
        self.gate.set()
        served = app.create_app(answers, Batcher(self._answer, 2), {})
        config = uvicorn.Config(served, http=connections.Connection, log_level="error")
        self.server, self.listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        self.listener.listen(1024)
        self.clients = contextlib.ExitStack()

    def _answer(self, inputs):
        self.calls.append(inputs)
        self.entered.set()
        self.gate.wait()
        return [{"padding": " " * size} for size in inputs]

    def send(self, content):
        client = self.clients.enter_context(socket.create_connection(self.listener.getsockname()))
        client.sendall(content)
        return client

    def wait_for(self, connections):
        until(lambda: len(self.server.server_state.connections) == connections)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def request(*inputs, spaces=0):
    body = json.dumps({"inputs": inputs}) + " " * spaces
    head = f"Host: x\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"POST /predict HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


def answer_to(client):
    with client, client.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


@pytest.fixture
def served(table):
    served = Served(answers_of(table.load(), task_of(table), 1))
    with served.listener, ThreadPoolExecutor(1) as thread, served.clients:
        thread.submit(served.server.run, [served.listener])
        yield served
        served.gate.set()
        served.server.should_exit = True


def test_stalled_uploads_keep_nobody_out(served):
    for _ in range(app.MOST_REQUESTS):
        served.send(request(1)[:-5])
    until(lambda: len(served.server.server_state.tasks) == app.MOST_REQUESTS)
    assert answer_to(served.send(request(1)))[0] == answer_to(served.send(HEALTH))[0] == 200


def test_uploads_that_fill_the_memory_keep_out_only_large_ones(served, monkeypatch):
    monkeypatch.setattr(admission, "MOST_BYTES_ARRIVING", 1500)
    monkeypatch.setattr(admission, "SMALL_BODY", 100)
    large = request(1, spaces=1000)
    stalled = served.send(large[:-1])
    until(lambda: answer_to(served.send(large))[0] == 503)
    assert answer_to(served.send(request(1)))[0] == 200
    stalled.close()
    until(lambda: answer_to(served.send(large))[0] == 200)


@pytest.mark.parametrize(
    "content",
    [b"", request(1)[:30], request(1)[:-5], request(50 << 20)],
    ids=["silent", "head", "body", "answer"],
)
def test_a_client_that_stalls_is_dropped_and_one_that_waits_for_the_model_is_not(
    served, monkeypatch, content
):
    monkeypatch.setattr(connections, "SECONDS_BETWEEN_CHECKS", 0.3)
    served.send(content)
    until(lambda: served.calls or not content.endswith(b"}"))
    served.gate.clear()
    patient = served.send(request(1))
    until(lambda: [1] in served.calls)
    served.wait_for(connections=1)
    time.sleep(0.7)
    served.gate.set()
    assert answer_to(patient)[0] == 200


def test_a_trickle_is_dropped_and_a_steady_upload_is_not(served, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_BETWEEN_CHECKS", 0.5)
    steady = served.send(request(1, spaces=10**7)[:200])
    trickle = served.send(request(1, spaces=10**7)[:200])
    with pytest.raises(ConnectionError):
        for pieces in range(1, 400):  # noqa: B007
            steady.sendall(b" " * 20_000)
            trickle.sendall(b" ")
            time.sleep(0.02)
    steady.sendall(request(1, spaces=10**7)[200 + pieces * 20_000 :])
    assert answer_to(steady)[0] == 200


def test_the_model_is_not_called_for_clients_that_have_left(served, monkeypatch):
    monkeypatch.setattr(admission, "MOST_REQUESTS", 4)
    served.gate.clear()
    clients = [served.send(request(1, 2, 3, 4))]
    served.entered.wait()
    clients += [served.send(request(5)) for _ in range(3)]
    until(lambda: answer_to(served.send(HEALTH))[1]["status"] == "full")
    for client in clients:
        client.close()
    until(lambda: not served.server.server_state.tasks)
    assert answer_to(served.send(HEALTH))[0] == 200
    monkeypatch.setattr(admission, "STUCK_SECONDS", 0)
    assert answer_to(served.send(HEALTH)) == (503, {"status": "stuck"})
    served.gate.set()
    assert answer_to(served.send(request(6)))[0] == answer_to(served.send(HEALTH))[0] == 200
    assert served.calls == [[1, 2], [6]]


def test_it_serves_inside_an_event_loop_until_it_is_interrupted(table, caplog):
    def use_then_interrupt():
        until(lambda: "Serving" in caplog.text)
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", caplog.text)[1])
            client = socket.create_connection(("127.0.0.1", port))
            client.sendall(request(ROW))
            return answer_to(client)[0]
        finally:
            _thread.interrupt_main()

    async def cell():
        before = signal.getsignal(signal.SIGINT)
        glassrun.serve(table, port=0)
        assert signal.getsignal(signal.SIGINT) is before

    with ThreadPoolExecutor(1) as other:
        status = other.submit(use_then_interrupt)
        asyncio.run(cell())
    assert status.result() == 200


IN_BACKGROUND = """
import sys, threading, glassrun
serving = lambda: glassrun.serve(glassrun.Run(sys.argv[1]), port=0)
threading.Thread(target=serving, daemon=True).start()
sys.stdin.read()
"""


def test_a_server_on_a_daemon_thread_lets_python_exit(table, spawn):
    program = spawn("-c", IN_BACKGROUND, table.path, stdin=subprocess.PIPE)
    port = int(re.search(r"127\.0\.0\.1:(\d+)", program.stderr.readline())[1])
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(request(ROW))
    assert answer_to(client)[0] == 200
    program.stdin.close()
    assert program.wait(60) == 0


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


def test_an_upload_in_a_form_is_told_what_to_send(client):
    response = client.post("/predict", files={"file": b"\x89PNG"})
    assert response.status_code == 415 and "--data-binary" in response.json()["detail"]
