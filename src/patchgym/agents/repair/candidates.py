"""Generic single edits at the suspect lines, likeliest first. No model has a part in them.

An edit's weight is its line's suspicion times the odds that an edit of its kind is the fix.
"""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from patchgym.agents.repair.localisation import Suspect
from patchgym.agents.repair.source import Edit, Token, indent_of
from patchgym.languages.protocol import Language

Weighted = tuple[float, Edit]
_Splice = tuple[float, int, int, str]  # the odds, and the columns that a text replaces

MOST_LINES = 150
_SHARPNESS = 2  # the power to which a line's suspicion counts
# Most mutations are undone by another. They come from a real parser, and so are seldom nonsense.
_MUTATIONS = defaultdict(
    lambda: 0.2,
    operator=1.0, comparison=1.0, constant=0.6, inverted_condition=0.5, removed_condition=0.3,
    removed_assignment=0.15, removed_loop=0.02, wrong_variable=0.6, wrong_argument=0.6,
    wrong_attribute=0.4, wrong_call=0.6, wrong_index=0.5, wrong_bound=0.5, wrong_string=0.1,
    wrong_exception=0.1, swapped_arguments=0.5, swapped_operands=0.4, missing_term=0.5,
    extra_guard=0.1, extra_call=0.15, missing_call=0.3,
)  # fmt: skip
_ALIKE = """+ - * / // %, += -= *= /= //= =, == != < <= > >=, === !==, and or, && ||, & | ^, << >>,
    ++ --, break continue return, if elif while, True False None, true false, null undefined,
    min max sum len abs, int float str bool round, list set tuple sorted reversed dict"""
_GROUPS = {word: group.split() for group in _ALIKE.split(",") for word in group.split()}
_KEYWORDS = {
    *keyword.kwlist, "is not", "not in", "self", "cls", "this", "const", "let", "var", "func",
    "function", "new", "typeof", "of", "throw", "case", "switch", "true", "false", "null", "nil",
    "undefined", "_",
}  # fmt: skip
_SETS = {"=", "+=", "-=", "*=", ":="}
_DEFINES = {"def", "func", "function"}
_CLOSES = {"(": ")", "[": "]", "{": "}"}
_JOINS = {"+", "-", "*", "/", "//", "%", "**", "and", "or", "&&", "||", "&", "|", ","}
_AROUND = {"{} + 1": 0.12, "{} - 1": 0.12, "-{}": 0.02, "{} * 2": 0.01, "{} / 2": 0.01}
_AROUND_IN_PYTHON = _AROUND | {
    "abs({})": 0.04, "len({})": 0.04, "sorted({})": 0.04, "int({})": 0.03, "str({})": 0.03,
    "list({})": 0.04, "set({})": 0.02, "tuple({})": 0.02, "float({})": 0.01, "sum({})": 0.01,
    "round({})": 0.01, "{}.lower()": 0.04, "{}.upper()": 0.01, "{}.strip()": 0.03,
    "{}.copy()": 0.02, "{}.items()": 0.01, "{}.values()": 0.01, "{}[0]": 0.02, "{}[-1]": 0.01,
    "{}[1:]": 0.02, "{}[:-1]": 0.02, "{}[::-1]": 0.02, "not {}": 0.04, "{}()": 0.01,
}  # fmt: skip
_AROUND_ELSEWHERE = _AROUND | {
    "!{}": 0.02, "len({})": 0.02, "{}.length": 0.02, "Math.abs({})": 0.02, "Math.floor({})": 0.02,
    "{}.toLowerCase()": 0.02, "{}.trim()": 0.02,
}  # fmt: skip
_IN_THE_FAILURE = 2.0


def single_edits(suspects: Sequence[Suspect], language: Language, failure: str) -> list[Weighted]:
    """No two are the same, though some may not parse. Of two as likely, the smaller is first."""
    lines = [(score, each.source.path, at) for each in suspects for at, score in each.lines.items()]
    suspicion = {(path, at): score**_SHARPNESS for score, path, at in sorted(lines)[-MOST_LINES:]}
    odds: dict[Edit, float] = defaultdict(float)
    for suspect in suspects:
        edits = _Edits(suspect, failure)
        for at in suspect.span:
            if score := suspicion.get((suspect.source.path, at)):
                for weight, edit in edits.at(at):
                    odds[edit] = max(odds[edit], score * weight)
    for source in dict.fromkeys(suspect.source for suspect in suspects):
        spans = {s.name: s.span for s in suspects if s.source is source}
        near = {name: [suspicion.get((source.path, at), 0) for at in spans[name]] for name in spans}
        for mutation in language.mutations(source.path, source.data):
            if any(near.get(mutation.location.function or "", ())):
                edit = source.edit_to(mutation.buggy_text().encode(mutation.encoding))
                numbers = range(edit.start - (edit.start == edit.stop), edit.stop)
                score = max((suspicion.get((source.path, at), 0) for at in numbers), default=0)
                odds[edit] += score * _MUTATIONS[mutation.kind]
    ranked = sorted(odds, key=lambda edit: (-round(odds[edit], 9), _size(edit), edit))
    return [(odds[edit], edit) for edit in ranked if odds[edit] and _size(edit)]


def _size(edit: Edit) -> int:
    return edit.stop - edit.start + len(edit.lines)


class _Edits:
    """Those of one suspect that its tokens alone suggest, in any language."""

    def __init__(self, suspect: Suspect, failure: str) -> None:
        self._source, self._code = suspect.source, list(suspect.lines)
        self._told = set(re.findall(r"""\w+|'[^'\n]{0,20}'|"[^"\n]{0,20}\"""", failure))
        self._variables: Counter[str] = Counter()
        self._reads: Counter[str] = Counter()
        self._since: dict[str, int] = {}
        self._own_members: set[str] = set()
        self._called: set[str] = set()
        self._literals: dict[str, set[str]] = defaultdict(set)
        self._members: dict[str, set[str]] = defaultdict(set)
        for at in self._code:
            tokens = self._source.tokens[at]
            for index, token in enumerate(tokens):
                if token.kind in ("number", "string") and len(token.text) < 20:
                    self._literals[token.kind].add(token.text)
                elif _is_variable(tokens, index):
                    self._variables[token.text] += 1
                    is_set = index == 0 and tokens[1:] and tokens[1].text in _SETS
                    self._reads[token.text] += token.text in self._since and not is_set
                    self._since.setdefault(token.text, at)
                elif index and tokens[index - 1].text == ".":
                    self._own_members.add(token.text)
        for tokens in self._source.tokens:
            if len(tokens) > 2 and tokens[0].text in _DEFINES and tokens[1].kind == "name":
                self._called.add(tokens[1].text)
            for owner, dot, member in zip(tokens, tokens[1:], tokens[2:], strict=False):
                if dot.text == "." and member.kind == "name":
                    self._members[owner.text].add(member.text)

    def at(self, at: int) -> Iterator[Weighted]:
        path, line, tokens = self._source.path, self._source.lines[at], self._source.tokens[at]
        for odds, start, end, text in (*self._of_tokens(at), *self._of_terms(at)):
            if text != line[start:end]:
                yield odds, Edit(path, at, at + 1, (line[:start] + text + line[end:],))
        if tokens[0].text not in ("def", "func", "function", "async", "@", "class"):
            yield from self._of_line(at)
        yield from self._insertions(at)

    def _of_tokens(self, at: int) -> Iterator[_Splice]:
        tokens = self._source.tokens[at]
        for index, token in enumerate(tokens):
            place, before = (token.start, token.end), tokens[index - 1].text if index else ""
            others: Iterable[tuple[float, str]] = ()
            if token.text in _GROUPS and before != "." and token.text not in self._variables:
                odds = 0.03 if token.text == "=" else 0.25 if token.kind == "sign" else 0.08
                others = ((odds, other) for other in _GROUPS[token.text])
            elif token.kind == "number":
                others = self._numbers(token.text)
            elif token.kind == "string":
                near = {*self._literals["string"], *(t for t in self._told if t[0] in "'\"")}
                others = _shared(0.3, {*near, '""', '" "'})
            elif before == "." and index > 1:
                members = self._members[tokens[index - 2].text]
                others = _shared(0.2, members) + _shared(0.4, members & self._own_members)
            elif token.text in self._called and before not in _DEFINES:
                others = _shared(0.4, self._called)
            elif _is_variable(tokens, index):
                others = self._names(token.text, at)
            suspicious = _IN_THE_FAILURE if token.kind == "name" and token.text in self._told else 1
            yield from ((odds * suspicious, *place, other) for odds, other in others)
            if token.text in ("not", "!", "-", "~"):
                end = tokens[index + 1].start if index + 1 < len(tokens) else token.end
                yield 0.3, token.start, end, ""

    def _numbers(self, text: str) -> Iterator[tuple[float, str]]:
        yield from _shared(0.15, self._literals["number"] | {"0", "1", "2", "-1"})
        yield from _shared(0.1, filter(str.isdecimal, self._told))
        yield from _shared(0.1, self._variables)
        if re.fullmatch(r"\d{1,15}(\.\d{1,15})?", text):
            value = float(text) if "." in text else int(text)
            yield from ((0.5, str(other)) for other in (value + 1, value - 1))
            yield from ((0.05, str(other)) for other in (value * 10, value * 2, value + 2, -value))

    def _names(self, name: str, at: int) -> Iterator[tuple[float, str]]:
        """A variable that is set and never read is likely to be missing somewhere."""
        for odds, other in _shared(0.6, self._known(at)):
            yield odds * (1 if self._reads[other] else 5), other
        if self._since[name] < at:
            yield from ((0.02, other) for other in ("0", "1"))

    def _known(self, at: int) -> list[str]:
        return [name for name, since in self._since.items() if since <= at]

    def _of_terms(self, at: int) -> Iterator[_Splice]:
        line, tokens = self._source.lines[at], self._source.tokens[at]
        around = _AROUND_IN_PYTHON if self._source.is_python else _AROUND_ELSEWHERE
        unused = [name for name in self._known(at) if not self._reads[name]]
        for first, stops in _terms(tokens):
            start, end, last = tokens[first].start, tokens[stops[-1] - 1].end, stops[-1]
            before, after = (
                tokens[i].text if 0 <= i < len(tokens) else "" for i in (first - 1, last)
            )
            if after in _SETS or before in {"for", *_DEFINES}:
                continue
            term, is_result = line[start:end], before == "return" and after in ("", ";")
            if tokens[first].kind == "name" or len(stops) > 1 or tokens[first].text in _CLOSES:
                for form, odds in around.items():
                    yield odds * (3 if is_result else 1), start, end, form.format(term)
                for odds, other in _shared(0.06, self._known(at)):
                    signs = ("+", "-", "*", "," if after == ")" else "and")
                    for text in (f"{term} {sign} {other}".replace(" ,", ",") for sign in signs):
                        yield odds * (8 if other in unused else 0.3), start, end, text
            for cut, stop in pairwise(stops):  # without one of its attributes, calls or indices
                is_method = tokens[cut].text == "." and stop < last and tokens[stop].text == "("
                stop = stops[stops.index(stop) + 1] if is_method else stop
                yield 0.15 if is_method else 0.05, tokens[cut].start, tokens[stop - 1].end, ""
                if tokens[cut].text == "(" and stop - cut > 2:
                    inner = line[tokens[cut].end : tokens[stop - 1].start]
                    yield 0.2, start, tokens[stop - 1].end, inner
            if before in _JOINS and first > 1:
                yield 0.1 if before == "," else 0.3, tokens[first - 2].end, end, ""
            if after in _JOINS and last + 1 < len(tokens):
                yield 0.05 if after == "," else 0.2, start, tokens[last + 1].start, ""

    def _of_line(self, at: int) -> Iterator[Weighted]:
        path, lines = self._source.path, self._source.lines
        line, margin = lines[at], indent_of(lines[at])
        stop = at + 1
        while stop < len(lines) and len(indent_of(lines[stop])) > len(margin):
            stop += 1
        stop += stop > at + 1 and stop < len(lines) and lines[stop].strip() == "}"
        block = lines[at:stop]
        yield 0.15, Edit(path, at, stop, ())
        if stop < len(lines) and indent_of(lines[stop]) == margin and lines[stop].strip():
            yield 0.08, Edit(path, at, stop + 1, (lines[stop], *block))
        if not self._source.is_python:
            return
        if len(block) > 1:
            inner = indent_of(block[1])
            yield (
                0.08,
                Edit(path, at, stop, tuple(margin + e.removeprefix(inner) for e in block[1:])),
            )
        elif self._source.tokens[at][0].text not in _KEYWORDS - {"self"}:
            yield 0.08, Edit(path, at, stop, (f"{margin}return {line.lstrip()}",))
        for other in self._margins(at) - {margin}:
            yield 0.08, Edit(path, at, stop, tuple(other + e.removeprefix(margin) for e in block))

    def _margins(self, at: int) -> set[str]:
        """The indentations that a statement there could have."""
        before = [indent_of(self._source.lines[each]) for each in self._code[1:] if each < at]
        return {margin for margin in before if len(margin) <= len(before[-1])}

    def _insertions(self, at: int) -> Iterator[Weighted]:
        """After the line: a statement that the function has elsewhere, or a common one."""
        lines, known = self._source.lines, self._known(at)
        following = next((each for each in self._code if each > at), at)
        opens = self._source.tokens[at][-1].text in (":", "{")
        own = indent_of(lines[following if opens else at])
        margins = {own} if opens or not self._source.is_python else {own, *self._margins(at + 1)}
        simple = [lines[each].strip() for each in self._code[1:]]
        simple = [text for text in simple if text[-1] not in ":{}(,[" and text[0] not in ")]"]
        steps = [f"{name} {sign} 1" for name in known for sign in ("+=", "-=")]
        statements = [
            *_shared(0.1, simple),
            *_shared(0.06, steps),
            *_shared(0.05 if following > at else 0.5, (f"return {name}" for name in known)),
            *_shared(0.05, ("break", "continue", "return")),
        ]
        for margin in margins:
            if len(margin) >= len(indent_of(lines[following])) or following == at:
                for odds, text in statements:
                    yield odds, Edit(self._source.path, at + 1, at + 1, (margin + text,))
        if self._source.is_python:
            fresh = [name for name in known if self._since[name] == at]
            exits = {text for text in simple if text.startswith(("return", "raise", "continue"))}
            exits |= {"return None", "return False", "return 0", "return []", 'return ""'}
            for name in fresh:
                for odds, leave in _shared(0.1, {*exits, f"return {name}", "continue"}):
                    for test in (f"not {name}", f"{name} is None"):
                        guard = f"{own}if {test}:", f"{own}    {leave}"
                        yield odds, Edit(self._source.path, at + 1, at + 1, guard)


def _shared(odds: float, choices: Iterable[str]) -> list[tuple[float, str]]:
    """The more there are, the less likely is each."""
    distinct = sorted(set(choices))
    return [(odds / len(distinct), choice) for choice in distinct]


def _is_variable(tokens: Sequence[Token], index: int) -> bool:
    token, after = tokens[index], tokens[index + 1].text if index + 1 < len(tokens) else ""
    is_member = index > 0 and tokens[index - 1].text == "."
    return token.kind == "name" and token.text not in _KEYWORDS and not is_member and after != "("


def _terms(tokens: Sequence[Token]) -> Iterator[tuple[int, list[int]]]:
    """Each operand's first token, and where it stops after each attribute, call or index."""
    closing, opened = {}, []
    for index, token in enumerate(tokens):
        if token.text in _CLOSES:
            opened.append(index)
        elif opened and token.text == _CLOSES[tokens[opened[-1]].text]:
            closing[opened.pop()] = index
    trailers: set[int] = set()
    for first, token in enumerate(tokens):
        is_word = token.kind != "sign" and token.text not in _KEYWORDS - {"self", "cls", "this"}
        if first in trailers or not (is_word or first in closing):
            continue
        stops = [closing.get(first, first) + 1]
        while (stop := stops[-1]) + 1 < len(tokens):
            if tokens[stop].text == ".":
                stops.append(stop + 2)
            elif stop in closing and tokens[stop].text != "{":
                stops.append(closing[stop] + 1)
            else:
                break
            trailers.add(stop + (tokens[stop].text == "."))
        yield first, stops
