"""Orders edits, the baseline's and the model's own, by how likely each is to be the fix.

Three kinds of evidence add up, as log odds: the model's log-prob of the edit as its reply; how much
more natural the code is after the edit; and the baseline's odds, which know the tests' coverage.
Naturalness is judged by the base model, since training on diffs dulls that sense.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import log
from typing import NamedTuple

from pydantic import Field

from patchgym.agents.repair.checkout import Diagnosis
from patchgym.agents.repair.localisation import Suspect
from patchgym.agents.repair.prompts import shown_lines
from patchgym.agents.repair.replies import read_reply, write_reply
from patchgym.agents.repair.source import Candidate
from patchgym.chat.messages import system, user
from patchgym.protocols import Model
from patchgym.records import Message
from patchgym.settings import Settings

_WRITE_CODE = [system("You write correct code."), user("Write the function.")]
_FOLLOWING_LINES = 4  # further down, an edit seldom changes what is expected


class RankingSettings(Settings):
    ranked: int = Field(default=96, ge=0)
    """How many of the baseline's edits are ranked, under `fix` and `--attempts`. 0 turns it off."""
    samples: int = Field(default=8, ge=0)
    """Further replies that are sampled in each episode, and ranked with those."""
    reply_weight: float = Field(default=1.0, ge=0)
    """The weight of an edit's log-prob as the model's reply."""
    naturalness: float = Field(default=0.0, ge=0)
    """The weight of the log-prob that the code gains by the edit. It loads the base model too."""
    shortlist: int = Field(default=16, ge=1)
    """How many of the best untried edits have their naturalness measured."""
    length_bonus: float = 1.1
    """Added to that gain for each token that the code grows by, or deletions would win."""
    prior: float = Field(default=0.6, ge=0)
    """The weight of the baseline's own log odds."""


class Option(NamedTuple):
    candidate: Candidate
    reply: str
    log_odds: float
    """The baseline's, against its best edit."""


@dataclass
class Ranking:
    """For one prompt. It lasts over the episodes that share a budget of attempts."""

    settings: RankingSettings
    prompt: Sequence[Message]
    diagnosis: Diagnosis
    shown: Sequence[Suspect]
    _scores: dict[Option, float] = field(default_factory=dict)
    _natural: dict[Option, float] = field(default_factory=dict)

    async def add_samples(self, model: Model) -> None:
        calls = (model.chat(self.prompt) for _ in range(self.settings.samples))
        texts = sorted({reply.text for reply in await asyncio.gather(*calls)})
        await self.add(model, filter(None, (read_reply(text, self.shown) for text in texts)))

    async def add(self, model: Model, sampled: Iterable[Candidate]) -> None:
        """The baseline's edits come with the first call."""
        options = []
        if not self._scores:
            count = self.settings.ranked
            options = await asyncio.to_thread(listed_options, self.diagnosis, self.shown, count)
        known = [*self._scores, *options]
        replies = {option.reply for option in known}
        unlisted = min((option.log_odds for option in known), default=0.0)
        for candidate in sampled:
            reply = reply_for(candidate, self.diagnosis, self.shown)
            if reply and reply not in replies and self.diagnosis.parses(candidate):
                replies.add(reply)
                options.append(Option(candidate, reply, unlisted))
        weights = self.settings
        for option, as_reply in zip(options, await self._as_replies(model, options), strict=True):
            self._scores[option] = weights.reply_weight * as_reply + weights.prior * option.log_odds

    async def best(self, model: Model, tried: Callable[[Candidate], bool]) -> Option | None:
        weights, ranked = self.settings, sorted(self._scores, key=lambda at: -self._scores[at])
        shortlist = list(
            islice((at for at in ranked if not tried(at.candidate)), weights.shortlist)
        )
        new = [option for option in shortlist if option not in self._natural]
        for option, (gain, growth) in zip(new, await self._gains(model, new), strict=True):
            self._natural[option] = weights.naturalness * (gain + weights.length_bonus * growth)
        return max(shortlist, key=lambda at: self._scores[at] + self._natural[at], default=None)

    async def _as_replies(self, model: Model, options: Sequence[Option]) -> list[float]:
        if not (options and self.settings.reply_weight):
            return [0.0] * len(options)
        scores = await model.score(self.prompt, [option.reply for option in options])
        return [sum(logprobs) if logprobs else float("-inf") for logprobs in scores]

    async def _gains(self, model: Model, options: Sequence[Option]) -> list[tuple[float, int]]:
        """In log-prob and in tokens."""
        if not (options and self.settings.naturalness):
            return [(0.0, 0)] * len(options)
        pairs = [list(_before_and_after(option.candidate, self.shown)) for option in options]
        texts = list(dict.fromkeys(text for own in pairs for pair in own for text in pair))
        scores = zip(texts, await model.score(_WRITE_CODE, texts, base=True), strict=True)
        of = {text: logprobs[:-1] for text, logprobs in scores}  # less the end of the turn
        return [
            (
                sum(sum(of[new]) - sum(of[old]) for old, new in own if of[old] and of[new]),
                sum(len(of[new]) - len(of[old]) for old, new in own if of[old] and of[new]),
            )
            for own in pairs
        ]


def listed_options(diagnosis: Diagnosis, shown: Sequence[Suspect], count: int) -> list[Option]:
    """The baseline's first edits within the shown code."""
    visible = {(suspect.source.path, at) for suspect in shown for at in shown_lines(suspect)}
    options = (
        Option((edit,), reply, log(weight / diagnosis.edits[0][0]))
        for weight, edit in (diagnosis.edits if count else ())
        if (edit.path, edit.start - (edit.start == edit.stop)) in visible
        and diagnosis.parses((edit,))
        and (reply := reply_for((edit,), diagnosis, shown))
    )
    return list(islice(options, count))


def reply_for(candidate: Candidate, diagnosis: Diagnosis, shown: Sequence[Suspect]) -> str | None:
    source = diagnosis.sources[candidate[0].path]
    is_one_file = all(edit.path == source.path for edit in candidate)
    return write_reply(source, source.edited(candidate), shown) if is_one_file else None


def _before_and_after(candidate: Candidate, shown: Sequence[Suspect]) -> Iterator[tuple[str, str]]:
    """Each function that it changes, from its head until a little below the change."""
    for suspect in shown:
        source, numbers = suspect.source, shown_lines(suspect)
        edits = [
            edit
            for edit in candidate
            if edit.path == source.path and edit.start - (edit.start == edit.stop) in suspect.span
        ]
        if not edits:
            continue
        below = [at for at in numbers if at >= max(edit.stop for edit in edits)]
        old = {(at, 1): source.lines[at] for at in numbers if at not in below[_FOLLOWING_LINES:]}
        new = {
            (at, _): line
            for (at, _), line in old.items()
            if not any(edit.start <= at < edit.stop for edit in edits)
        }
        new |= {(edit.start, 0): "\n".join(edit.lines) for edit in edits if edit.lines}
        ending = "" if below[_FOLLOWING_LINES:] else "\n```"
        before, after = (
            "```\n" + "\n".join(lines[place].rstrip() for place in sorted(lines)) + ending
            for lines in (old, new)
        )
        yield before, after
