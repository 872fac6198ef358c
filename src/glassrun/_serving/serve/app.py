"""The HTTP interface. Bodies are read by hand, so that limits come before parsing."""

import json
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect

import glassrun
from glassrun._serving.serve.admission import (
    FORM,
    MOST_BYTES,
    MOST_REQUESTS,
    Queue,
    RefusalError,
    Uploads,
    as_json,
    while_connected,
)
from glassrun._serving.serve.answers import Answers
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.serve.generating import Generator
from glassrun._serving.serve.openai_api import openai_api
from glassrun._serving.writers import Writer

MOST_INPUTS = 1024
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not JSON."},
    413: {"description": f"The body is past {MOST_BYTES >> 20} MB, or {MOST_INPUTS} inputs."},
    415: {"description": "The body is a form, or a picture for a model that takes none."},
    422: {"description": "An input cannot be used. `field` names it."},
    503: {"description": f"{MOST_REQUESTS} requests are waiting, or too much is being uploaded."},
}


def create_app(
    answers: Answers,
    batcher: Batcher,
    about: Mapping[str, Any],
    writer: Writer | None = None,
    name: str = "",
) -> FastAPI:
    # FastAPI's own pages fetch their viewers from the internet, and are blank without it.
    app = FastAPI(title="glassrun", version=glassrun.__version__, docs_url=None, redoc_url=None)
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    uploads = Uploads()
    queue = Queue(batcher, [] if answers.picture else answers.schema()["examples"])
    if writer:
        generator = Generator(writer, batcher.call, batcher.batch_size)
        app.mount("/v1", openai_api(generator, uploads, queue, name))

    @app.post("/predict", responses=_responses(), openapi_extra={"requestBody": _body(answers)})
    async def predict(request: Request) -> Response:
        """One result for each input, in order."""
        try:
            inputs = _inputs(await uploads.read(request), answers)
            results = await while_connected(request.receive, queue.results(inputs))
        except RefusalError as refusal:
            return as_json({"detail": str(refusal), "field": refusal.field}, refusal.status)
        except ClientDisconnect:
            return Response(status_code=400)
        if answers.numbered:
            results = [{"row": row, **result} for row, result in enumerate(results)]
        return as_json({"results": results})

    @app.get("/health", responses={503: {"description": "`status` is full, stuck or failing."}})
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """Whether a request would be answered now, with the run, its model and its step."""
        status = await queue.status()
        return as_json({"status": status, **about}, 200 if status == "ok" else 503)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def try_it() -> HTMLResponse:
        return HTMLResponse(page)

    return app


def _inputs(body: bytes, answers: Answers) -> list[Any]:
    """The content tells JSON from a picture, since curl and others mislabel both."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        if answers.picture and not re.match(rb"\s*([\[{]|$)", body):
            return [body]
        if answers.picture:
            raise RefusalError(
                400, f"The body is not a picture, and is not JSON ({error})."
            ) from None
        if isinstance(error, UnicodeDecodeError):
            raise RefusalError(415, f"The body is not UTF-8 text. {FORM}.") from None
        raise RefusalError(400, f"The body is not JSON ({error}). {FORM}.") from None
    inputs = content.get("inputs") if isinstance(content, dict) else None
    if not isinstance(inputs, list) or not inputs:
        raise RefusalError(422, f"inputs: it must be a list of one or more. {FORM}.", "inputs")
    if len(inputs) > MOST_INPUTS:
        detail = f"inputs: there are {len(inputs)}, and the limit is {MOST_INPUTS} a request."
        raise RefusalError(413, detail, "inputs")
    return inputs


def _list_under(name: str, items: Mapping[str, Any], **limits: int) -> dict[str, Any]:
    fields = {name: {"type": "array", "items": items, **limits}}
    return {"schema": {"type": "object", "properties": fields, "required": [name]}}


def _body(answers: Answers) -> dict[str, Any]:
    schema = answers.schema()
    inputs = _list_under("inputs", schema, minItems=1, maxItems=MOST_INPUTS)
    content = {"application/json": {**inputs, "example": {"inputs": schema["examples"]}}}
    if answers.picture:
        content = {"image/*": {"schema": {"type": "string", "format": "binary"}}, **content}
    return {"required": True, "content": content}


def _responses() -> dict[int | str, dict[str, Any]]:
    result = {"type": "object", "description": "The columns of `glassrun predict`, or `text`."}
    return {200: {"content": {"application/json": _list_under("results", result)}}, **_REFUSALS}
