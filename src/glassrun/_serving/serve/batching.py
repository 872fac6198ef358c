"""Joins the requests that arrive while the model is busy into its next call."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from glassrun._data.rows import FieldError


@dataclass(eq=False)
class _Request:
    inputs: list[Any]
    future: asyncio.Future[list[Any]]


class Batcher:
    """No request waits for company: one that finds the model free goes alone, at once."""

    def __init__(self, answer: Callable[[list[Any]], list[Any]], batch_size: int) -> None:
        self._answer, self.batch_size = answer, batch_size
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "glassrun-serve")
        self._worker: asyncio.Task[None] | None = None
        self._call_began: float | None = None

    async def results(self, inputs: list[Any]) -> list[Any]:
        """If this is cancelled, the model is called no more on its behalf."""
        request = _Request(inputs, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await request.future
        except asyncio.CancelledError:
            if request in self._waiting:
                self._waiting.remove(request)
            raise

    async def call(self, function: Callable[[], Any]) -> Any:
        """Other work with the model takes its turn in the same thread."""

        def timed() -> Any:
            self._call_began = time.monotonic()
            try:
                return function()
            finally:
                self._call_began = None

        return await asyncio.get_running_loop().run_in_executor(self._thread, timed)

    def seconds_in_call(self) -> float:
        began = self._call_began
        return 0.0 if began is None else time.monotonic() - began

    def close(self) -> None:
        self._thread.shutdown()

    async def _work(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft()]
            room = self.batch_size - len(taken[0].inputs)
            while self._waiting and (room := room - len(self._waiting[0].inputs)) >= 0:
                taken.append(self._waiting.popleft())
            loop = asyncio.get_running_loop()
            outcomes = await loop.run_in_executor(self._thread, self._outcomes, taken)
            for request, outcome in zip(taken, outcomes, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)

    def _outcomes(self, requests: list[_Request]) -> list[list[Any] | Exception]:
        """A failed batch is halved until the request at fault stands alone."""
        try:
            results = iter(self._in_batches(requests))
        except Exception as error:
            if half := len(requests) // 2:
                return self._outcomes(requests[:half]) + self._outcomes(requests[half:])
            return [error]
        return [list(itertools.islice(results, len(request.inputs))) for request in requests]

    def _in_batches(self, requests: list[_Request]) -> list[Any]:
        inputs = [one for request in requests for one in request.inputs]
        results: list[Any] = []
        try:
            for first in range(0, len(inputs), self.batch_size):
                if all(request.future.cancelled() for request in requests):
                    break
                self._call_began = time.monotonic()
                results += self._answer(inputs[first : first + self.batch_size])
        except FieldError as error:
            raise FieldError(len(results) + error.row, error.field, error.cause) from None
        finally:
            self._call_began = None
        return results
