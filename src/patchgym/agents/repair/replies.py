"""The reply format: a diff without numbers, whose lines are found by their text.

    -    if low < high:
    +    if low <= high:

A line that starts with a blank stays, and places what is inserted next to it. `@@` parts hunks.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations, product

from patchgym.agents.repair.localisation import Suspect
from patchgym.agents.repair.source import Candidate, Edit, Source, indent_of, overlap

_FENCED = re.compile(r"(?ms)^```.*?$(.*?)(?:^```|\Z)")
_HEADER = re.compile(r"(---|\+\+\+) ([ab]/|\S+\.\w+\s*$)")
_CONTEXTS = sorted(product(range(4), range(3)), key=lambda pair: (sum(pair), pair[1]))


def read_reply(text: str, suspects: Sequence[Suspect]) -> Candidate | None:
    """None unless it holds a change, and every hunk fits one of the suspects."""
    blocks = [block for block in _FENCED.findall(text) if re.search(r"(?m)^[-+]", block)]
    edits: list[Edit] = []
    for hunk in _hunks("\n@@\n".join(blocks) or text):
        bare = [line for line in hunk if line[0] != " "]  # models misquote what stays
        if (placed := _place(hunk, suspects) or _place(bare, suspects)) is None:
            return None
        edits += placed
    is_sound = edits and not any(overlap(*pair) for pair in combinations(edits, 2))
    return tuple(edits) if is_sound else None


def write_reply(source: Source, fixed: bytes, suspects: Sequence[Suspect]) -> str | None:
    """The shortest reply that makes this change, but for blank lines. None if there is none."""
    whole = source.edit_to(fixed)
    numbers = [at for at in range(whole.start, whole.stop) if source.lines[at].strip()]
    old, new = [source.lines[at] for at in numbers], [line for line in whole.lines if line.strip()]
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    numbers.append(whole.stop)
    wanted = _filled(Source(source.path, fixed).lines)
    for up, down in _CONTEXTS:
        hunks = []
        for _, start, stop, first, last in (block for block in blocks if block[0] != "equal"):
            before = _filled(source.lines[max(0, numbers[start] - 20) : numbers[start]])[::-1][:up]
            after = _filled(source.lines[numbers[stop] : numbers[stop] + 20])[:down]
            sides = (
                (" ", before[::-1]),
                ("-", old[start:stop]),
                ("+", new[first:last]),
                (" ", after),
            )
            hunks.append("\n".join(sign + line for sign, lines in sides for line in lines))
        candidate = read_reply(text := "\n@@\n".join(hunks), suspects) or ()
        fits = {edit.path for edit in candidate} == {source.path}
        if fits and _filled(Source(source.path, source.edited(candidate)).lines) == wanted:
            return text
    return None


def _hunks(text: str) -> Iterator[list[str]]:
    hunk: list[str] = []
    for line in [*text.replace("\r\n", "\n").split("\n"), "@@"]:
        is_part = line.startswith((" ", "-", "+")) and not _HEADER.match(line)
        starts_anew = is_part and line[0] == "-" and bool(hunk) and hunk[-1][0] == "+"
        if starts_anew or (line and not is_part):
            if any(each[0] != " " for each in hunk):
                yield hunk
            hunk = []
        if is_part and (line[0] == "+" or line[1:].strip()):
            hunk.append(line.rstrip())


def _place(hunk: Sequence[str], suspects: Sequence[Suspect]) -> list[Edit] | None:
    """Where the lines occur twice, the more suspect place is meant."""
    old = [line[1:] for line in hunk if line[0] != "+"]
    wanted, found = [line.strip() for line in old], []
    for suspect in suspects if old else ():
        lines = suspect.source.lines
        numbers = [at for at in suspect.span if lines[at].strip()]
        texts = [lines[at].strip() for at in numbers]
        for start in range(len(texts)):
            if texts[start : start + len(old)] == wanted:
                place = numbers[start : start + len(old)]
                exact = [lines[at].rstrip() for at in place] == old
                suspicion = max(suspect.suspicion[at - suspect.span.start] for at in place)
                found.append(((exact, suspicion), suspect.source, place))
    if not found:
        return None
    _, source, place = max(found, key=lambda each: each[0])
    given, real = indent_of(old[0]), indent_of(source.lines[place[0]])
    edits: list[Edit] = []
    numbered, stop = iter(place), place[0]
    for line in hunk:
        start, stop = (stop, stop) if line[0] == "+" else (at := next(numbered), at + 1)
        new = (_reindented(line[1:], given, real),) if line[0] == "+" else ()
        if line[0] == " ":
            continue
        if edits and edits[-1].stop == start:
            edits[-1] = edits[-1]._replace(stop=stop, lines=edits[-1].lines + new)
        else:
            edits.append(Edit(source.path, start, stop, new))
    return edits


def _reindented(line: str, given: str, real: str) -> str:
    """A reply that misquotes a line's indentation has its new lines off by as much."""
    if not line or given == real:
        return line
    if line.startswith(given):
        return real + line.removeprefix(given)
    return real[: max(0, len(real) - len(given) + len(indent_of(line)))] + line.lstrip()


def _filled(lines: Sequence[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]
