"""Drops clients that keep the server waiting. uvicorn itself times only idle connections."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

SECONDS_BETWEEN_CHECKS, FEWEST_BYTES = 15.0, 15_000


class Connection(H11Protocol):
    """Between two checks a client must move `FEWEST_BYTES`, or its request must come a stage on.

    That holds for a head, a body and an answer alike. Waiting for the model does not count.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._received = 0
        self._check_later()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _stage(self) -> tuple[object, ...]:
        return self.cycle, self.conn.their_state, self.conn.our_state

    def _check_later(self) -> None:
        now = self._stage(), self._received, self.transport.get_write_buffer_size()
        self._timer = asyncio.get_running_loop().call_later(
            SECONDS_BETWEEN_CHECKS, self._check, *now
        )

    def _check(self, stage: tuple[object, ...], received: int, unsent: int) -> None:
        still_unsent = self.transport.get_write_buffer_size()
        moved = self._received - received + unsent - still_unsent
        is_ours = (
            self.conn.their_state in (h11.DONE, h11.MUST_CLOSE)
            and self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY)
            and not still_unsent
        )
        if is_ours or stage != self._stage() or moved >= FEWEST_BYTES:
            self._check_later()
        else:
            self.transport.abort()  # Closing would wait until the client had read all.
