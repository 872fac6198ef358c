"""Loads a run, and answers requests until it is told to stop."""

import signal
import socket
import threading
import warnings
from contextlib import ExitStack, closing
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt

from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, Which
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.sources import task_of
from glassrun._serving.writers import writer_of
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.text import search_in
from glassrun._torch.devices import pick_device
from glassrun._util.errors import GlassrunError, GlassrunWarning, import_extra, log
from glassrun._util.files import read_json
from glassrun._util.settings import checked

_SECONDS_TO_FINISH = 60


def serve(
    run: Run,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    step: Which = None,
    top: int = 1,
    batch_size: int = 64,
    device: str | torch.device | None = None,
    precision: str | None = None,
) -> None:
    """Serve a run's model over HTTP, at `POST /predict`, until SIGTERM or Ctrl-C.

    A model that writes text also speaks OpenAI's protocol, under `/v1`.
    Requests that arrive together share one call of the model, of up to `batch_size` inputs.
    `step` chooses the checkpoint, and `top` is how many of the likeliest classes to give.
    `precision` is that of `DecodeOptions`, for a model that writes text.
    """
    if not isinstance(run, Run):
        raise GlassrunError(f"Give a glassrun.Run(run_dir). Found {run!r:.60}.")
    port = checked("argument", "port", port, Annotated[int, Field(ge=0, le=65535)])
    top = checked("argument", "top", top, PositiveInt)
    batch_size = checked("argument", "batch_size", batch_size, PositiveInt)
    import_extra("fastapi", "serve")
    uvicorn = import_extra("uvicorn", "serve")
    from glassrun._serving.serve.app import create_app
    from glassrun._serving.serve.connections import Connection

    folder, task = run.checkpoint(step), task_of(run)
    if precision:
        search_in(task, precision)
    model = run.load(step=folder).to(pick_device(device)).eval()
    answers, writer = answers_of(model, task, top), writer_of(model, task)
    about = {"model": run.config["model"], "step": read_json(folder / STATE)["step"]}
    about |= {"run": run.path.resolve().name, "predicts": getattr(run.data.kind, "label", None)}
    if precision:  # This converts the model, or warns that it cannot.
        answers(answers.schema()["examples"])
    with ExitStack() as cleanup:
        # They would quote what clients send, and Python remembers each text for good.
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=GlassrunWarning))
        # The first call imports and allocates.
        if writer:
            next(writer.write([writer.of_text("")], DecodeOptions(max_new_tokens=1)))
        elif not answers.picture:
            answers(answers.schema()["examples"])
        batcher = cleanup.enter_context(closing(Batcher(answers, batch_size)))
        listener = cleanup.enter_context(_listen(host, port))
        config = uvicorn.Config(
            create_app(answers, batcher, about, writer, about["run"]),
            http=Connection,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        address = f"[{host}]" if ":" in host else host
        log.info(f"Serving step {about['step']} at http://{address}:{listener.getsockname()[1]}")
        _run_aside(server, listener)


def _run_aside(server: Any, listener: socket.socket) -> None:
    """In a notebook this thread already runs an event loop, so the server gets one of its own."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            server.run([listener])
        except BaseException as error:
            errors.append(error)

    # An executor's thread would keep Python from exiting when the caller's is a daemon.
    thread = threading.Thread(target=run, name="glassrun-http", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            thread.join(0.2)  # On Windows, no signal interrupts a wait.
    finally:
        server.should_exit = True
        thread.join()
    if errors:
        raise errors[0]


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise GlassrunError(f"Cannot listen on port {port} of {host}: {error}.") from None
    # Connections inherit this. Without it each answer waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
