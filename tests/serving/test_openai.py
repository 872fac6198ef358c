"""OpenAI's protocol, spoken to its own client by a server on loopback."""

import contextlib
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import tiny_chats
import tiny_models
import torch
import uvicorn
from playwright.sync_api import expect, sync_playwright
from quick_runs import train

import glassrun
from glassrun._serving.serve import admission, app, connections
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.sources import task_of
from glassrun._serving.writers import writer_of
from glassrun._util.names import find

pytestmark = pytest.mark.filterwarnings(
    "ignore:TensorBoard will show no graph", "ignore:deprecated"
)
LINE = "1 é😀 the END <b>2"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It knows `LINE` by heart, in bytes, and after "x" it never stops."""
    folder = tmp_path_factory.mktemp("line")
    base = tiny_models.of_family(folder / "base", "llama", initializer_range=0.05)
    (folder / "lines").write_text(f"{LINE}\n{'x' * 80}\n" * 30, encoding="utf-8")
    problem = find("problem", "text")(source=folder / "lines", vocabulary=str(base))
    sizes = {"tuning": "whole", "max_length": 32, "batch_size": 256, "precision": "float32"}
    return train(folder, problem, "pretrained_lm", steps=150, learning_rate=0.02, **sizes)


class Served:
    """`rows` has the size of each call of the model, which waits for `gate`."""

    def __init__(self, run, batch_size):
        self.model, self.rows, self.gate = run.load(), [], threading.Event()
        self.model.context = 2000
        self.gate.set()
        self.model.register_forward_pre_hook(self._note)
        task = task_of(run)
        answers, writer = answers_of(self.model, task, 1), writer_of(self.model, task)
        about = {"model": "m", "step": 1}
        served = app.create_app(answers, Batcher(answers, batch_size), about, writer, "mine")
        config = uvicorn.Config(served, http=connections.Connection, log_level="error")
        self.server, self.listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def _note(self, _, arguments):
        self.rows.append(len(arguments[0]))
        self.gate.wait()

    def complete(self, prompt="1", **options):
        options = {"temperature": 0} | options
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def chat(self, content="1", **options):
        options = {"temperature": 0, "messages": [{"role": "user", "content": content}]} | options
        return self.client.chat.completions.create(model="any", **options)


@contextlib.contextmanager
def serving(run, batch_size=8):
    served = Served(run, batch_size)
    with served.listener, ThreadPoolExecutor(1) as thread, served.client:
        thread.submit(served.server.run, [served.listener])
        try:
            yield served
        finally:
            served.gate.set()
            served.server.should_exit = True


@pytest.fixture(scope="module")
def served(run):
    with serving(run) as served:
        yield served


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, LINE[1:], "stop", 18),
        ({"max_tokens": 3}, " é", "length", 3),
        ({"max_tokens": 5}, " é\ufffd", "length", 5),
        ({"stop": ["END", "e EN", ""]}, " é😀 th", "stop", 11),
        ({"stop": "ENDS"}, LINE[1:], "stop", 18),
        ({"stop": " é"}, "", "stop", 3),
    ],
)
def test_an_answer_is_the_same_whole_and_streamed(served, options, text, reason, tokens):
    usage = {"prompt_tokens": 2, "completion_tokens": tokens, "total_tokens": 2 + tokens}
    whole, chat = served.complete(**options), served.chat(**options)
    assert (whole.choices[0].text, chat.choices[0].message.content) == (text, text)
    for reply in (whole, chat):
        assert (reply.choices[0].finish_reason, reply.usage.to_dict()) == (reason, usage)
    options = options | {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.complete(**options)
    assert "".join(one.choices[0].text for one in chunks) == text
    assert [one.choices[0].finish_reason for one in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (last.choices, last.usage.to_dict()) == ([], usage)
    first, *others, _ = (one.choices and one.choices[0].delta for one in served.chat(**options))
    assert first.role == "assistant" and not any(one.role for one in others)
    assert "".join(one.content for one in (first, *others)) == text


def test_a_sample_follows_its_seed_and_its_own_settings_in_any_company(served):
    def sample(seed, **options):
        options = {"temperature": 2, "max_tokens": 12, "n": 2} | options
        return [one.text for one in served.complete(["1", ""], seed=seed, **options).choices]

    alone = [sample(seed) for seed in range(4)]
    with ThreadPoolExecutor(5) as clients:
        greedy = clients.submit(sample, 0, top_p=0.01, max_tokens=3)
        assert list(clients.map(sample, range(4))) == alone
    assert greedy.result()[:2] == [" é"] * 2
    assert len({*map(str, alone)}) == 4 and sample(None, n=8) != sample(None, n=8)


def test_a_request_joins_one_under_way_and_does_not_wait_for_its_end(run, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_BETWEEN_CHECKS", 0.2)
    with serving(run) as served, served.complete("xx", max_tokens=1900, stream=True) as endless:
        next(endless)
        assert served.complete().choices[0].text == LINE[1:]
        assert 2 in served.rows
        served.gate.clear()
        time.sleep(0.7)  # A stream that waits for the model is no stalled client.
        served.gate.set()
        assert all(next(endless).choices[0].finish_reason is None for _ in range(100))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(run, monkeypatch, stream):
    monkeypatch.setattr(admission, "MOST_REQUESTS", 1)
    body = json.dumps({"prompt": "xx", "max_tokens": 1900, "temperature": 0, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
    with serving(run, batch_size=1) as served:
        served.gate.clear()
        with socket.create_connection(served.listener.getsockname()) as leaving:
            leaving.sendall(f"{head}\r\n\r\n{body}".encode())
            until(lambda: served.rows)
            with pytest.raises(openai.InternalServerError, match="queue is at its limit"):
                served.complete()
        until(lambda: httpx.get(f"{served.url}/health").status_code == 200)
        served.gate.set()
        assert served.complete(max_tokens=3).choices[0].text == " é"
        assert len(served.rows) == 1 + 3


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "messages[0].content[0].type"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(served, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat(**options)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_other_paths_and_bodies_get_that_shape_too(served):
    (model,) = served.client.models.list()
    assert model.id == served.client.models.retrieve("mine").id == "mine"
    with pytest.raises(openai.NotFoundError, match="This server has GET /v1/models"):
        served.client.embeddings.create(model="mine", input="a")
    for body in (b"{", b"[]", b"\xff"):
        reply = httpx.post(f"{served.url}/v1/completions", content=body)
        assert reply.status_code == 400 and "JSON" in reply.json()["error"]["message"]
    half = httpx.post(f"{served.url}/v1/completions", content=rb'{"prompt": "\ud83d", "n": null}')
    assert half.status_code == 200


def test_a_broken_model_is_an_error_and_the_server_goes_on(run):
    with serving(run) as served:
        hook = served.model.register_forward_hook(lambda *call: call[2] * torch.nan)
        with pytest.raises(openai.InternalServerError, match="The model failed"):
            served.complete()
        with pytest.raises(openai.APIError, match="The model failed"):
            list(served.complete(stream=True))
        hook.remove()
        assert served.complete().choices[0].text == LINE[1:]


def test_a_model_of_our_own_continues_words_with_their_space(tmp_path):
    (tmp_path / "lines").write_text("a b c d\n" * 60)
    problem = find("problem", "text")(source=tmp_path / "lines", vocabulary="words")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "max_length": 8, "batch_size": 64}
    with serving(train(tmp_path, problem, "lstm_lm", steps=40, learning_rate=0.05, **sizes)) as one:
        assert [found.text for found in one.complete(["a", "a b c"]).choices] == [" b c d", " d"]


@pytest.mark.filterwarnings("ignore:.*did not stop")
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_streams_predicts_answers_to_clients_at_once(tmp_path, family):
    base, source = tiny_models.of_family(tmp_path / "base", family), tmp_path / "chats.jsonl"
    problem = find("problem", "chats")(source=tiny_chats.colours(source), pretrained=str(base))
    settings = {"tuning": "whole", "precision": "float32", "learning_rate": 0.01}
    run = train(tmp_path, problem, "pretrained_chat", steps=30, **settings)
    prompts = ["sky", "12 and and and and grass", "3 snow", "coal coal"]
    found = glassrun.predict(run, prompts, options=glassrun.DecodeOptions(max_new_tokens=9))
    expected = [one["text"][0] for one in found]
    assert any(expected)
    with serving(run) as served, ThreadPoolExecutor(4) as clients:

        def streamed(prompt):
            chunks = served.chat(prompt, max_tokens=9, stream=True)
            return "".join(one.choices[0].delta.content for one in chunks)

        assert list(clients.map(streamed, prompts)) == expected
        assert [one.text for one in served.complete(prompts, max_tokens=9).choices] == expected


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")
def test_the_page_chats_in_a_browser_and_shows_answers_as_text(served):
    chromium = shutil.which("chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.goto(served.url)
        for text in ("1", "1 é"):
            page.get_by_label("Message").fill(text)
            with page.expect_request("**/chat/completions") as sent:
                page.keyboard.press("Enter")
            expect(page.locator("#send")).to_be_enabled()
        turns = ["1", LINE[1:], "1 é", LINE[3:]]
        assert page.locator("#turns p").all_text_contents() == turns
        assert [one["content"] for one in sent.value.post_data_json["messages"]] == turns[:3]
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#turns p")).to_have_count(0)
