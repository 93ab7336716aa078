"""Text to token ids and back, without confusing a control token with text that spells it.

Text is *escaped* here: a control token stands for its id, unless `ESCAPE` breaks its spelling.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ESCAPE = "\ufdd0"  # a noncharacter, which Unicode keeps for uses like this
_CACHED_CHARS = 16_384
_ESCAPED = re.compile(f"{ESCAPE}(.)", re.DOTALL)


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, template: str) -> None:
        self._tokenizer = tokenizer
        self.controls: dict[str, int] = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or _is_markup(token.content, template)
        }
        self._spellings = {index: spelling for spelling, index in self.controls.items()}
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        # `split_special_tokens` would still match `<think>`, which Qwen does not call special.
        backend = tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._cached = lru_cache(maxsize=2048)(self._encode)

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Make every string in `value` plain text, but for the control tokens in `keep`."""

        def spell(found: re.Match[str]) -> str:
            return found[0] if found[0] in keep else ESCAPE.join(found[0])

        def escape_text(text: str) -> str:
            return self.control.sub(spell, whole_characters(text).replace(ESCAPE, ESCAPE * 2))

        return _map_text(escape_text, value)

    def encode(self, escaped: str) -> tuple[int, ...]:
        return (self._cached if len(escaped) <= _CACHED_CHARS else self._encode)(escaped)

    def _encode(self, escaped: str) -> tuple[int, ...]:
        if ESCAPE not in escaped:
            return tuple(self._tokenizer.encode(escaped, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for piece in self.control.split(escaped):
            if piece in self.controls:
                ids.append(self.controls[piece])
            else:
                ids += self._plain.encode(unescape(piece), add_special_tokens=False).ids
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The escaped text of these ids."""
        pieces: list[str] = []
        for is_control, run in groupby(ids, self._spellings.__contains__):
            if is_control:
                pieces += (self._spellings[index] for index in run)
            else:
                text = self._tokenizer.backend_tokenizer.decode(list(run), False)
                pieces.append(self.escape(text))
        return "".join(pieces)

    def decode_settled(self, ids: Sequence[int]) -> str:
        """The same, less the bytes at the end that further ids may join into a character."""
        end, spelling = len(ids), self._tokenizer.backend_tokenizer.id_to_token
        # SentencePiece decodes a run of byte tokens as one: a bad byte spoils those before it.
        while end and (spelling(ids[end - 1]) or "").startswith("<0x"):
            end -= 1
        return self.decode(ids[:end]).rstrip("\ufffd")


def unescape(value: Any) -> Any:
    return _map_text(lambda text: _ESCAPED.sub(r"\1", text), value)


def whole_characters(value: Any) -> Any:
    """JSON can carry half a surrogate pair, which neither a tokenizer nor a log takes."""
    return _map_text(lambda text: text.encode(errors="replace").decode(), value)


def _is_markup(spelling: str, template: str) -> bool:
    """Some tokenizers also add ordinary words, or runs of spaces, as tokens."""
    return spelling.startswith("<|") or (spelling.startswith(("<", "[")) and spelling in template)


def _map_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(change, key): _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(change, item) for item in value]
    return value
