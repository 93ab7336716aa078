"""Finds the final answer of a reply, and compares it with the `answer` column.

math-verify reads and compares mathematics. What is here picks the part of the text to give it, and
judges what it is not made for: words, choices and a spreadsheet's numbers.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from patchgym.rewards.maths import equivalent

_LONGEST = 500  # characters of an answer that math-verify is given
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+(e[-+]?\d{1,3})?", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
_HASHES = re.compile(r"####(?!#)(.*)")
_HEADING = re.compile(r"^\s*#{2,}.*|^\W*step \d+", re.IGNORECASE | re.MULTILINE)
_SAID = re.compile(
    r"\banswer\**(?: is\b\**:?|:)(?=[\s*]*(\$\$[^$]+\$\$|\\\[[\s\S]{1,500}?\\\]|.{1,500}))",
    re.IGNORECASE,
)
_CHOICE = re.compile(r"(?:option |choice )?\(?([a-j])(?:$|[).:]\**(?:\s|$))")
_HEDGED = re.compile(r"^\W*not\b|^\S+ or\b", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-z{])(?!sqrt|sin|cos|tan|log|exp)[a-z]{3,}", re.IGNORECASE)
_MATHS = re.compile(r"[\d\\^=+]")
_DATE_OR_TIME = re.compile(r"\d+([-./]\d+){2,}|\d+(:\d\d)+.*")
_SPREADSHEET_ERROR = re.compile(r"#+|#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")


class _Final(NamedTuple):
    text: str
    mark: Literal["set apart", "said"] | None


def is_right(reply: str, cell: object) -> bool:
    if unmatchable(cell):
        return False
    gold = _gold(cell)
    # "2,5" is a decimal or a pair, and nothing in the cell tells which.
    decimal = [gold.replace(".", "").replace(",", ".")] if _has_decimal_comma(gold) else []
    return any(_same(reply, reading) for reading in (*decimal, gold))


def unmatchable(cell: object) -> str | None:
    """Why no reply could be right."""
    cell = _unwrapped(cell)
    if isinstance(cell, dict) or (isinstance(cell, list) and str in map(type, cell)):
        return "holds several values, where one answer is needed"
    if cell in (None, []) or not (gold := _gold(cell)):
        return "is empty"
    return "is a spreadsheet's error" if _SPREADSHEET_ERROR.fullmatch(gold) else None


def doubtful(cell: object) -> str | None:
    """How a cell is read, where its author may have meant something else."""
    if _has_decimal_comma(gold := _gold(cell)):
        return "may be a decimal or a list, so both readings are paid"
    if len(gold) > 200 and _WORD.search(gold):
        return "marks no final answer with #### or \\boxed{}, so a reply must repeat all of it"
    return None


def _unwrapped(cell: object) -> object:
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _gold(cell: object) -> str:
    return _final(str(_unwrapped(cell)), numeric=False).text


def _has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not _GROUPED.fullmatch(text)


def _same(reply: str, gold: str) -> bool:
    wanted = _number(gold)
    numeric = bool(_MATHS.search(gold)) and not _DATE_OR_TIME.fullmatch(gold)
    given, mark = _final(reply, numeric)
    if wanted is not None and (number := _number(given)) is not None:
        whole = wanted == wanted.to_integral_value()
        return abs(number - wanted) <= (0 if whole else abs(wanted) * Decimal("1e-12"))
    if given and (_plain(given) or given) == (_plain(gold) or gold):
        return True
    if mark and (wanted is not None or not numeric) and _HEDGED.search(given):
        return False
    if not numeric:
        choice = _CHOICE.match(_plain(given))
        sentence = _plain(given.partition(". ")[0]) if mark == "said" else None
        return _plain(gold) in (sentence, choice and choice[1])

    if mark is None:
        given = _HEADING.sub("", given)[-_LONGEST:]
    elif _WORD.search(given):  # prose, of which the first value counts
        given = f"answer: {given}"
    else:
        given = _boxed(given)
    if len(given) > 2 * _LONGEST or not _MATHS.search(given):
        return False
    if wanted is None:
        return equivalent(_boxed(gold), given, 6)
    return equivalent(_boxed(f"{wanted:f}"), given, 6 - min(wanted.adjusted(), 0))


def _final(text: str, numeric: bool) -> _Final:
    """The last answer that is set apart, or else the last that is announced, or else all."""
    text = text.replace("\N{MINUS SIGN}", "-").strip()
    if apart := max(_set_apart(text), default=None):
        return _Final(_final(apart[1], numeric).text, "set apart")
    for said in reversed(_SAID.findall(text)):
        if not numeric or _MATHS.search(said):  # not "I hope that this answer is helpful"
            return _Final(said.strip(), "said")
    return _Final(text, None)


def _set_apart(text: str) -> Iterator[tuple[int, str]]:
    """Each with its place, the last box only."""
    yield from ((found.start(), found[1]) for found in _TAGGED.finditer(text))
    for found in _HASHES.finditer(text):  # GSM8K's mark, which is also a Markdown heading
        ends = found.end() == len(text) and not _HEADING.match(found[1])
        if found[1].strip() and (ends or _number(found[1]) is not None):
            yield found.start(), found[1]
    for box in list(_BOX.finditer(text))[-1:]:
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                yield box.start(), text[box.end() : brace.start()]
                break


def _number(text: str) -> Decimal | None:
    text = re.sub(r"\\?[$€£]|\*\*|\\!", "", text).replace("{,}", ",").strip().removesuffix(".")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^-\d.]", "", text)
    return Decimal(text) if len(text) <= _LONGEST and _NUMBER.fullmatch(text) else None


def _boxed(formula: str) -> str:
    bare = re.sub(r"(?<!\\)\$|\\[][()]|\*\*$|^\*\*", "", formula.removesuffix("."))
    return f"\\boxed{{{' '.join(bare.split())}}}"


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:text\w*|math\w+)\{([^{}]*)\}", r"\1", text)
    text = " ".join(text.casefold().strip(" \t\n.*\"'`$").split())
    return text[1] if re.fullmatch(r"\([a-j]\)", text) else text
