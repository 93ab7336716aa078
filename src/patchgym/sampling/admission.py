"""Lets as many episodes sample as the cache can hold to their ends. The oldest go first.

With more, each would push out the prefix that another needs next, and every call would compute
its whole prompt again. How long episodes get is learned from those that run and have ended.
"""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from patchgym.protocols import Sampler
from patchgym.records import Sample, SampleRequest


@dataclass(eq=False)
class Seat:
    """The sampler, as one episode sees it."""

    admission: "Admission"
    group: Hashable
    """Episodes of a group share their first prompt."""
    most_calls: int
    most_tokens: int
    first: int = 0
    longest: int = 0
    admitted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def can_score(self) -> bool:
        return getattr(self.admission.sampler, "can_score", False)

    async def sample(self, request: SampleRequest) -> Sample:
        if not request.scored:
            self.admission.note(self, len(request.prompt_ids) + request.max_tokens)
        await self.admitted.wait()
        return await self.admission.sampler.sample(request)


class Admission:
    """For a sampler that tells its `cache_tokens`. With any other, no episode waits."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._seats: list[Seat] = []
        self._ended = self._later_calls = self._growth = 0

    @contextmanager
    def seat(self, group: Hashable, calls: int, context: int) -> Iterator[Seat]:
        self._seats.append(seat := Seat(self, group, calls, context))
        self._admit()  # its first request may be for a score
        try:
            yield seat
        finally:
            self._seats.remove(seat)
            self._ended += bool(seat.first)
            self._admit()

    def note(self, seat: Seat, tokens: int) -> None:
        """A call of this size is about to be made."""
        if seat.first:
            self._later_calls += 1
            self._growth += max(0, tokens - seat.longest)
        seat.first, seat.longest = seat.first or tokens, max(seat.longest, tokens)
        self._admit()

    def _admit(self) -> None:
        capacity = getattr(self.sampler, "cache_tokens", None)
        claimed, groups = 0, set()
        for seat in self._seats:
            before = claimed
            if capacity and seat.first and self._growth:
                claimed += self._final_size(seat) - seat.first * (seat.group in groups)
                groups.add(seat.group)
            fits = not (capacity and before) or claimed <= capacity
            (seat.admitted.set if fits else seat.admitted.clear)()

    def _final_size(self, seat: Seat) -> int:
        """Until some episode has ended, each is taken to use all of its calls."""
        calls = min(seat.most_calls - 1, self._later_calls / (self._ended or 1e-9))
        expected = seat.first + round(calls * self._growth / self._later_calls)
        return max(seat.longest, min(expected, seat.most_tokens))
