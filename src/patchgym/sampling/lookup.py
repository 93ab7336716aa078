"""Prompt lookup: guesses how a reply goes on, from where its last tokens have stood before."""

from array import array
from collections.abc import Sequence

_MATCHES = (12, 6, 3, 2)  # lengths of a match, the surest first
_FREE_ROWS = 8  # reading the weights takes a pass about as long as this many tokens do
_WIDTH = array("I").itemsize


class PromptLookup:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._text, self._prompt_length = bytearray(array("I", prompt)), len(prompt)

    def guess(self, reply: Sequence[int], most: int, batch: int) -> tuple[int, ...]:
        """As many tokens as are likely to pay for their rows, in a pass of `batch` calls."""
        text = self._text
        text += array("I", reply[len(text) // _WIDTH - self._prompt_length :]).tobytes()
        for length in _MATCHES if most > 0 else ():
            # A match of n tokens goes on for k more about n / (n + k) of the time, or less.
            count = min(most, length * _FREE_ROWS // (batch + 1))
            if not count:
                break
            ending = text[-length * _WIDTH :]
            found = text.rfind(ending, 0, len(text) - _WIDTH)
            if found >= 0 and found % _WIDTH == 0:
                return tuple(array("I", text[found + len(ending) :][: count * _WIDTH]))
        return ()
