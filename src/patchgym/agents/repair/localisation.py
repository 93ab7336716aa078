"""Fault localisation: ranks functions and lines by coverage spectra, tracebacks and names."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from math import log, sqrt
from typing import Self

from patchgym.agents.repair.source import Source
from patchgym.languages.protocol import Language
from patchgym.languages.runs import Observation

MOST_SUSPECTS = 20
_MOST_FILES = 30  # that are parsed, where only words point at them
# How much likelier each sign makes a function. These are priors, and not fitted.
_RAISES, _ON_THE_STACK, _NAMED = 2.0, 0.3, 1.0
_UNCOVERED, _CLEARED, _CONSTANT = 0.3, 0.02, 0.3
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ASSIGNED = re.compile(r"\s*(?:(?:export|const|let|var) )*(\w+)\s*(?::[^=]+)?=[^=]")


@dataclass(frozen=True)
class Suspect:
    """A function, or a paragraph of the code between functions."""

    source: Source
    name: str
    span: range
    """Indices into the source's lines."""
    score: float = 0.0
    suspicion: Sequence[float] = ()
    """For each line of the span. The most suspect one has `score`."""

    @classmethod
    def at(
        cls,
        source: Source,
        name: str,
        bounds: tuple[int, int],
        marked: tuple[int, int] | None = None,
    ) -> Self:
        """One that is given and not found, by line numbers as in a task's location."""
        first, last = marked or bounds
        span = range(bounds[0] - 1, min(bounds[1], len(source.lines)))
        return cls(source, name, span, 1.0, [float(first <= at + 1 <= last) for at in span])

    @cached_property
    def lines(self) -> dict[int, float]:
        """The suspicion of each line that holds code, by its index."""
        pairs = zip(self.span, self.suspicion, strict=True)
        return {at: score for at, score in pairs if self.source.tokens[at]}


def by_tests(
    sources: Mapping[str, Source], language: Language, run: Observation, failing: Sequence[str]
) -> list[Suspect]:
    """`run` has coverage. It may have tests besides the `failing` ones, which count as passed."""
    failed = set(failing)
    passed = {test for test, status in run.statuses.items() if status == "passed"}
    stacks = [[at for at in run.frames.get(test, ()) if at[0] in sources] for test in failing]
    raising = Counter(stack[-1] for stack in stacks if stack)
    passing_on = Counter(place for stack in stacks for place in set(stack))
    names = [_words(test.partition("[")[0].rpartition("::")[2]) for test in failing]

    def spectrum(path: str, number: int) -> float | None:
        """Ochiai's measure, with more weight on being run by every failing test."""
        if not (tests := set(run.covered.get(path, {}).get(number, ()))):
            return None
        bad, good = len(tests & failed), len(tests & passed)
        return bad and bad / len(failed) * sqrt(bad / (bad + good))

    def weighed(place: Suspect) -> Suspect:
        path, scores, last = place.source.path, [], None
        for at in place.span:
            line = path, at + 1
            score = spectrum(*line)
            if not score and passing_on[line]:  # the test had turned the tracer off
                score = passing_on[line] / len(failed) / 2
            last = last if score is None else score
            sign = (_RAISES * raising[line] + _ON_THE_STACK * passing_on[line]) / len(failed)
            factor = _UNCOVERED if score is None else 1 + sign
            scores.append(None if last is None else last * factor)
        top = max(filter(None, scores), default=0.0)
        own = _words(place.name.rpartition(".")[2])
        named = sum(len(own & name) for name in names) / len(names) / (len(own) or 1)
        lines = [max(_UNCOVERED * top if each is None else each, _CLEARED * top) for each in scores]
        return _scaled(place, lines, 1 + _NAMED * named)

    reached = {path for path, _ in passing_on} | {
        path
        for path, lines in run.covered.items()
        if path in sources and not all(map(failed.isdisjoint, lines.values()))
    }
    places = [place for path in sorted(reached) for place in _places(sources[path], language)]
    suspects = _best([weighed(place) for place in places])
    return _best([*suspects, *_constants_of(suspects, places)])


def by_words(sources: Mapping[str, Source], language: Language, text: str) -> list[Suspect]:
    """Where no test points anywhere: the code that shares the rarest words with this text."""
    wanted = _words(text)
    files = {path: _words("\n".join([path, *each.lines])) for path, each in sources.items()}
    rare = _rarity(wanted, list(files.values()))

    def weight(words: set[str]) -> float:
        return sum(rare[word] for word in sorted(words & wanted))

    ranked = sorted(files, key=lambda path: (-weight(files[path]), path))
    places = [at for path in ranked[:_MOST_FILES] for at in _places(sources[path], language)]
    bodies = [[_words(place.source.lines[at]) & wanted for at in place.span] for place in places]
    rare = _rarity(wanted, [set().union(*body) for body in bodies])

    def weighed(place: Suspect, body: list[set[str]]) -> Suspect:
        title = weight(_words(f"{place.source.path} {place.name}"))
        score = (0.1 + 2 * title + weight(set().union(*body))) / len(body) ** 0.15
        own = _words(place.name.rpartition(".")[2])
        score *= 1 + _NAMED * len(own & wanted) / (len(own) or 1)
        lines = [3 + weight(words) for words in body]
        return _scaled(place, lines, score * (1 if place.name else _CONSTANT) / max(lines))

    return _best(list(map(weighed, places, bodies)))


def _places(source: Source, language: Language) -> Iterator[Suspect]:
    outside = {at for at, tokens in enumerate(source.tokens) if tokens}
    for function in language.functions(source.path, source.data):
        span = range(function.first - 1, min(function.last, len(source.lines)))
        outside -= set(span)
        yield Suspect(source, function.name, span)
    for _, run in groupby(enumerate(sorted(outside)), lambda pair: pair[1] - pair[0]):
        numbers = [at for _, at in run]
        yield Suspect(source, "", range(numbers[0], numbers[-1] + 1))


def _constants_of(suspects: Sequence[Suspect], places: Sequence[Suspect]) -> Iterator[Suspect]:
    """Code that runs on import has no spectrum, so a constant takes on that of a line using it."""
    used: dict[tuple[str, str], float] = {}
    for suspect in suspects[:3]:
        for at, score in suspect.lines.items():
            for token in suspect.source.tokens[at]:
                key = suspect.source.path, token.text
                used[key] = max(used.get(key, 0), score)
    known = {(suspect.source.path, suspect.span) for suspect in suspects}
    for place in places:
        if not place.name and (place.source.path, place.span) not in known:
            scores = [0.0]
            for at in place.span:
                found = _ASSIGNED.match(place.source.lines[at])
                scores.append(used.get((place.source.path, found[1]), 0) if found else scores[-1])
            yield _scaled(place, scores[1:], _CONSTANT)


def _scaled(place: Suspect, lines: Sequence[float], factor: float) -> Suspect:
    return replace(place, score=max(lines) * factor, suspicion=[each * factor for each in lines])


def _best(suspects: list[Suspect]) -> list[Suspect]:
    """Of two that tie, the one with more suspect lines has more room for a bug."""
    suspects.sort(key=lambda each: (-round(each.score, 9), -round(sum(each.lines.values()), 9)))
    return [each for each in suspects if each.score and each.lines][:MOST_SUSPECTS]


def _words(text: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in _WORD.findall(text)} - {"test", "self", ""}


def _rarity(words: set[str], texts: Sequence[set[str]]) -> dict[str, float]:
    """The inverse document frequency."""
    counts = Counter(word for text in texts for word in text & words)
    return {word: log((1 + len(texts)) / (0.5 + counts[word])) for word in words}
