"""Turns at the processor, for gradings. One whose tests only wait lends its turn to another."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._computing: set[object] = set()
        self._queue: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[Callable[[bool], None]]:
        """Gives a function to tell whether the work is waiting. Going on needs no new turn."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def waiting(is_waiting: bool) -> None:
            (self._computing.discard if is_waiting else self._computing.add)(turn)
            self._admit()

        self._queue.append(turn)
        self._admit()
        try:
            await turn
            yield waiting
        finally:
            waiting(True)

    def _admit(self) -> None:
        while self._queue and len(self._computing) < self._count:
            if not (turn := self._queue.popleft()).cancelled():
                self._computing.add(turn)
                turn.set_result(None)
