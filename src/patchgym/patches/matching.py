"""Finds the lines that two files share, in near-linear time whatever an agent wrote."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import accumulate

from patchgym.records import shared_prefix

_MAX_STEPS = 2_000_000  # of difflib's inner loop: a few tenths of a second


class _TooSlow(Exception):
    pass


class LineMatcher(SequenceMatcher[bytes]):
    """difflib, which is cubic at worst, while it is cheap. After that, patience diff."""

    b2j: dict[bytes, list[int]]

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new
        self._steps_before = [0, *accumulate(1 + len(self.b2j.get(line, ())) for line in old)]
        self._steps = 0

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._steps += self._steps_before[-1 if ahi is None else ahi] - self._steps_before[alo]
        if self._steps > _MAX_STEPS:
            raise _TooSlow
        return super().find_longest_match(alo, ahi, blo, bhi)

    def get_matching_blocks(self) -> list[Match]:
        try:
            return super().get_matching_blocks()
        except _TooSlow:
            return [*_patience(self._old, self._new), Match(len(self._old), len(self._new), 0)]


def _patience(old: list[bytes], new: list[bytes]) -> Iterator[Match]:
    """The anchors, each grown over the equal lines on both its sides."""
    old_at = new_at = size = 0  # the match that is growing
    for old_anchor, new_anchor in (*_anchors(old, new), (len(old), len(new))):
        old_gap, new_gap = old[old_at + size : old_anchor], new[new_at + size : new_anchor]
        head = shared_prefix(old_gap, new_gap)
        size += head
        if old_gap != new_gap:
            if size:
                yield Match(old_at, new_at, size)
            size = shared_prefix(old_gap[head:][::-1], new_gap[head:][::-1])
            old_at, new_at = old_anchor - size, new_anchor - size
        size += old_anchor < len(old)
    if size:
        yield Match(old_at, new_at, size)


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The places of the most lines that each file has once, and both in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    pairs = [(at, places[line]) for at, line in enumerate(old) if line in places]
    ends: list[int] = []  # the lowest end of an increasing subsequence of each length
    ranks = []
    for _, place in pairs:
        ranks.append(rank := bisect_left(ends, place))
        ends[rank : rank + 1] = [place]
    chain: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == len(ends) - len(chain) - 1:
            chain.append(pair)
    return chain[::-1]
