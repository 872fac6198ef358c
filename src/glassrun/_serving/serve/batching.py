"""Joins the requests that arrive while the model is busy into its next call."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from glassrun._data.tables.rows import FieldError

Request = list[Any]


class Batcher:
    """No request waits for company: one that finds the model free goes alone, at once."""

    def __init__(self, answer: Callable[[Request], list[Any]], batch_size: int) -> None:
        self._answer, self._batch_size = answer, batch_size
        self._waiting: deque[tuple[Request, asyncio.Future[list[Any]]]] = deque()
        self._thread = ThreadPoolExecutor(1, "glassrun-serve")
        self._worker: asyncio.Task[None] | None = None

    async def results(self, inputs: Request) -> list[Any]:
        future: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._waiting.append((inputs, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    def close(self) -> None:
        self._thread.shutdown()

    async def _work(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft()]
            room = self._batch_size - len(taken[0][0])
            while self._waiting and (room := room - len(self._waiting[0][0])) >= 0:
                taken.append(self._waiting.popleft())
            requests = [inputs for inputs, _ in taken]
            loop = asyncio.get_running_loop()
            outcomes = await loop.run_in_executor(self._thread, self._outcomes, requests)
            for (_, future), outcome in zip(taken, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _outcomes(self, requests: list[Request]) -> list[list[Any] | Exception]:
        """A failed batch is halved until the request at fault stands alone."""
        try:
            results = iter(self._in_batches([one for inputs in requests for one in inputs]))
        except Exception as error:
            if half := len(requests) // 2:
                return self._outcomes(requests[:half]) + self._outcomes(requests[half:])
            return [error]
        return [[next(results) for _ in inputs] for inputs in requests]

    def _in_batches(self, inputs: Request) -> list[Any]:
        results: list[Any] = []
        try:
            for first in range(0, len(inputs), self._batch_size):
                results += self._answer(inputs[first : first + self._batch_size])
        except FieldError as error:
            raise FieldError(len(results) + error.row, error.field, error.cause) from None
        return results
