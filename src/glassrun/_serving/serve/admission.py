"""Which requests get in: limits on bodies and on the queue, and clients that leave."""

import asyncio
import json
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from glassrun._data.rows import FieldError
from glassrun._serving.serve.batching import Batcher
from glassrun._util.errors import GlassrunError

MOST_BYTES = 16 << 20
MOST_REQUESTS = 256
MOST_BYTES_ARRIVING, SMALL_BODY = 1 << 30, 64 << 10
STUCK_SECONDS = 120.0
FORM = 'Send JSON such as {"inputs": [...]}'
T = TypeVar("T")


class RefusalError(Exception):
    def __init__(
        self, status: int, detail: str, field: str = "body", code: str | None = None
    ) -> None:
        super().__init__(detail)
        self.status, self.field, self.code = status, field, code


class Uploads:
    """A body that is still arriving takes no place in the queue, so only its memory is limited."""

    def __init__(self) -> None:
        self._arriving = 0

    async def read(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").startswith("multipart/"):
            alone = "a picture's bytes alone (curl --data-binary)"
            raise RefusalError(415, f"The body is a form. {FORM}, or {alone}.")
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        try:
            if declared <= MOST_BYTES:
                async for piece in request.stream():
                    body += piece
                    self._arriving += len(piece)
                    if len(body) > MOST_BYTES:
                        break
                    if len(body) > SMALL_BODY and self._arriving > MOST_BYTES_ARRIVING:
                        raise RefusalError(503, "Too many large bodies are arriving at once.")
        finally:
            self._arriving -= len(body)
        if max(declared, len(body)) > MOST_BYTES:
            raise RefusalError(413, f"The body is past the limit of {MOST_BYTES >> 20} MB.")
        return bytes(body)


class Queue:
    """Admits whole requests to the model, and knows whether it could answer one now."""

    def __init__(self, batcher: Batcher, example: list[Any]) -> None:
        self._batcher, self._sound_inputs = batcher, example
        self._waiting, self.has_failed = 0, False

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._waiting >= MOST_REQUESTS:
            raise RefusalError(503, f"The queue is at its limit of {MOST_REQUESTS} requests.")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def results(self, inputs: list[Any]) -> list[Any]:
        try:
            with self.place():
                results = await _results(self._batcher, inputs)
        except Exception as error:
            self.has_failed |= not isinstance(error, RefusalError)
            raise
        self._sound_inputs, self.has_failed = inputs[:1], False
        return results

    async def status(self) -> str:
        if self._batcher.seconds_in_call() > STUCK_SECONDS:
            return "stuck"
        if self._waiting >= MOST_REQUESTS:
            return "full"
        # An input that is known to work tells a broken model from an odd request.
        if self.has_failed and self._sound_inputs:
            try:
                await self.results(self._sound_inputs)
            except Exception:
                return "failing"
        return "ok"


def as_json(content: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else {}
    return Response(json.dumps(content), status, headers, media_type="application/json")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Once the body is read, the only message that can still come is that the client has left."""
    answer, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        leaving.cancel()


async def _results(batcher: Batcher, inputs: list[Any]) -> list[Any]:
    try:
        return await batcher.results(inputs)
    except FieldError as error:
        field = f"inputs[{error.row}]{'.' * bool(error.field)}{error.field}"
        raise RefusalError(422, f"{field}: {error.cause}", field) from None
    except RecursionError:
        raise RefusalError(422, "inputs: they are nested too deeply.", "inputs") from None
    except GlassrunError as error:
        raise RefusalError(422, str(error)) from None
