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
from glassrun._data.tables.rows import FieldError
from glassrun._serving.serve.answers import Answers
from glassrun._serving.serve.batching import Batcher
from glassrun._util.errors import GlassrunError

MOST_BYTES = 16 << 20
MOST_INPUTS = 1024
MOST_REQUESTS = 256
_FORM = 'Send JSON such as {"inputs": [...]}'
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not JSON."},
    413: {"description": f"The body is past {MOST_BYTES >> 20} MB, or {MOST_INPUTS} inputs."},
    415: {"description": "The body is a form, or a picture for a model that takes none."},
    422: {"description": "An input cannot be used. `field` names it."},
    503: {"description": f"{MOST_REQUESTS} requests are already waiting."},
}


class _RefusalError(Exception):
    def __init__(self, status: int, detail: str, field: str = "body") -> None:
        self.response = _json({"detail": detail, "field": field}, status)


def create_app(answers: Answers, batcher: Batcher, about: Mapping[str, Any]) -> FastAPI:
    # FastAPI's own pages fetch their viewers from the internet, and are blank without it.
    app = FastAPI(title="glassrun", version=glassrun.__version__, docs_url=None, redoc_url=None)
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    open_requests = 0

    @app.post("/predict", responses=_responses(), openapi_extra={"requestBody": _body(answers)})
    async def predict(request: Request) -> Response:
        """One result for each input, in order."""
        nonlocal open_requests
        if open_requests >= MOST_REQUESTS:
            busy = _json({"detail": f"The queue is at its limit of {MOST_REQUESTS} requests."}, 503)
            busy.headers["Retry-After"] = "1"
            return busy
        open_requests += 1
        try:
            results = await _results(batcher, _inputs(await _read(request), answers))
        except _RefusalError as refusal:
            return refusal.response
        finally:
            open_requests -= 1
        if answers.numbered:
            results = [{"row": row, **result} for row, result in enumerate(results)]
        return _json({"results": results})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is loaded, however busy it is."""
        return {"status": "ok", **about}

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def try_it() -> HTMLResponse:
        return HTMLResponse(page)

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _read(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        detail = f"The body is a form. {_FORM}, or a picture's bytes alone (curl --data-binary)."
        raise _RefusalError(415, detail)
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if declared <= MOST_BYTES:
            async for piece in request.stream():
                body += piece
                if len(body) > MOST_BYTES:
                    break
    except ClientDisconnect:
        raise _RefusalError(400, "The body was cut short.") from None
    if max(declared, len(body)) > MOST_BYTES:
        raise _RefusalError(413, f"The body is past the limit of {MOST_BYTES >> 20} MB.")
    return bytes(body)


def _inputs(body: bytes, answers: Answers) -> list[Any]:
    """The content tells JSON from a picture, since curl and others mislabel both."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        if answers.picture and not re.match(rb"\s*([\[{]|$)", body):
            return [body]
        if isinstance(error, UnicodeDecodeError):
            raise _RefusalError(415, f"The body is not UTF-8 text. {_FORM}.") from None
        raise _RefusalError(400, f"The body is not JSON ({error}). {_FORM}.") from None
    inputs = content.get("inputs") if isinstance(content, dict) else None
    if not isinstance(inputs, list) or not inputs:
        raise _RefusalError(422, f"inputs: it must be a list of one or more. {_FORM}.", "inputs")
    if len(inputs) > MOST_INPUTS:
        detail = f"inputs: there are {len(inputs)}, and the limit is {MOST_INPUTS} a request."
        raise _RefusalError(413, detail, "inputs")
    return inputs


async def _results(batcher: Batcher, inputs: list[Any]) -> list[Any]:
    try:
        return await batcher.results(inputs)
    except FieldError as error:
        field = f"inputs[{error.row}]{'.' * bool(error.field)}{error.field}"
        raise _RefusalError(422, f"{field}: {error.cause}", field) from None
    except RecursionError:
        raise _RefusalError(422, "inputs: they are nested too deeply.", "inputs") from None
    except GlassrunError as error:
        raise _RefusalError(422, str(error)) from None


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
