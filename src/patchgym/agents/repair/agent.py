"""An agent that a small model can learn: see the failure and the suspects, edit, test, go on."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from math import log
from typing import NamedTuple

from pydantic import Field

from patchgym import settings
from patchgym.agents.attempts import Attempts
from patchgym.agents.fixes import trusted_changes
from patchgym.agents.repair.checkout import Checkout, Diagnoses, Diagnosis, short_name
from patchgym.agents.repair.localisation import Suspect
from patchgym.agents.repair.replies import read_reply, write_reply
from patchgym.agents.repair.source import Candidate, Source
from patchgym.chat.messages import assistant, system, user
from patchgym.languages.registry import language_of
from patchgym.protocols import Model, Sandbox
from patchgym.records import Message, Task, Try, derive_seed

SYSTEM = "Fix the bug. Reply with a short diff:\n-wrong line\n+right line"
_MOST_LINES = 40  # of one suspect
_MOST_PAGES = 3
_REPORT_CHARS = 300
_WRONG_TRIES = 8


class _Option(NamedTuple):
    score: float
    candidate: Candidate
    reply: str


class RepairAgent:
    class Settings(settings.Settings):
        tries: int = Field(default=4, ge=1)
        """Model calls in an episode. Each is followed by at most one run of the tests."""
        suspects: int = Field(default=3, ge=1)
        """The most functions that are shown."""
        code_chars: int = Field(default=1600, ge=1)
        """No further function is shown that would take the code past this."""
        ranked: int = Field(default=96, ge=0)
        """How many of the baseline's edits the model ranks, where its sampler can score text."""
        length_bonus: float = 0.5
        """Added to a ranked reply's log-prob for each token."""
        prior: float = Field(default=1.0, ge=0)
        """How much the baseline's own order counts in that ranking."""
        recoveries: float = Field(default=0.25, ge=0, le=1)
        """The share of demonstrations that follow a wrong first try, which is not trained on."""

    runs_tests = True

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()
        self.diagnoses = Diagnoses()

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> None:
        await self.attempt(task, sandbox, model, Attempts(self.settings.tries))

    async def attempt(self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts) -> None:
        diagnosis = await self._diagnosis(task, sandbox)
        checkout = Checkout(task, sandbox, diagnosis, attempts, model.note)
        shown = self._shown(diagnosis, attempts.episodes)
        prompt = [system(SYSTEM), user(_describe(task, diagnosis, shown))]
        messages, ranking = list(prompt), _Ranking(self.settings, model, prompt, diagnosis, shown)
        for _ in range(self.settings.tries):
            reply = await model.chat(messages)
            said, candidate = reply.message, read_reply(reply.text, shown)
            if not candidate:
                model.note_unparsed(reply)
            report = checkout.objection(candidate) if candidate else "That fits no line shown."
            better = await ranking.better_than(None if report else candidate, checkout)
            if report or better:
                model.note(Try(report=report or "The model ranks another edit higher."))
            if better:
                said, candidate, report = assistant(better.reply), better.candidate, None
            source = "a ranked edit" if better else ""
            while candidate and not report:
                verdict, source = await checkout.test(candidate, source), "earlier edits together"
                if verdict.passed or not attempts.left:
                    return
                if not (candidate := checkout.combination()):
                    report = verdict.report
            messages += [said, user(f"{_head(report or '', _REPORT_CHARS)}\nTry another fix.")]

    async def demonstrate(self, task: Task, sandbox: Sandbox) -> list[Message]:
        changes = await trusted_changes(task, sandbox)
        if not changes:
            return []
        diagnosis = await self._diagnosis(task, sandbox)
        shown = self._shown(diagnosis, 0)
        parts = [write_reply(Source(at, old), new, shown) for at, (old, new) in changes.items()]
        if not all(parts):
            return []
        right = assistant("\n@@\n".join(filter(None, parts)))
        recovers = derive_seed(task.id, "recovery") % 1000 < 1000 * self.settings.recoveries
        recovers = recovers and bool(diagnosis.failures) and self.settings.tries > 1
        if recovers and (wrong := await self._wrong_try(task, sandbox, diagnosis, shown)):
            return [assistant(wrong) | {"weight": 0}, right]
        return [right]

    async def _wrong_try(
        self, task: Task, sandbox: Sandbox, diagnosis: Diagnosis, shown: Sequence[Suspect]
    ) -> str | None:
        """One of the baseline's likeliest edits that does fail. The tree is left as it was."""
        checkout = Checkout(task, sandbox, diagnosis, Attempts(_WRONG_TRIES))
        options = await asyncio.to_thread(_options, diagnosis, shown, _WRONG_TRIES)
        try:
            for option in sorted(options, key=lambda each: derive_seed(task.id, each.reply)):
                if not (await checkout.test(option.candidate)).passed:
                    return option.reply
        finally:
            for source in {suspect.source for suspect in shown}:
                await sandbox.write(source.path, source.data)
        return None

    async def _diagnosis(self, task: Task, sandbox: Sandbox) -> Diagnosis:
        if task.kind != "unvalidated":
            return await self.diagnoses.of(task, sandbox)
        # An example for SFT has no test that could point at its function, so it is just shown.
        assert task.location
        place, suspects = task.location, []
        source = Source(place.file, await sandbox.read(place.file))
        if bounds := place.function_lines or place.lines:
            suspects.append(Suspect.at(source, place.function or "", bounds))
        return Diagnosis(language_of(task), {source.path: source}, suspects)

    def _shown(self, diagnosis: Diagnosis, episode: int) -> list[Suspect]:
        """Every second episode on a task turns to suspects that the first had no room for."""
        pages: list[list[Suspect]] = [[]]
        for suspect in diagnosis.suspects:
            if suspect.score < diagnosis.suspects[0].score / 10:
                break
            chars = sum(len(_code(each)) for each in (*pages[-1], suspect))
            is_full = len(pages[-1]) == self.settings.suspects or chars > self.settings.code_chars
            if pages[-1] and is_full:
                pages.append([])
            pages[-1].append(suspect)
        later = pages[1:_MOST_PAGES]
        return later[episode // 2 % len(later)] if later and episode % 2 else pages[0]


class _Ranking:
    """The baseline's edits, by how likely the model is to give each as its first reply."""

    def __init__(
        self,
        settings: RepairAgent.Settings,
        model: Model,
        prompt: Sequence[Message],
        diagnosis: Diagnosis,
        shown: Sequence[Suspect],
    ) -> None:
        self._settings, self._model, self._prompt = settings, model, prompt
        self._diagnosis, self._shown = diagnosis, shown
        self._ranked: list[_Option] | None = None

    async def better_than(self, sampled: Candidate | None, checkout: Checkout) -> _Option | None:
        """The best untried one, unless the sampled edit is at least as likely."""
        if self._ranked is None:
            count = self._settings.ranked if self._model.can_score else 0
            options = await asyncio.to_thread(_options, self._diagnosis, self._shown, count)
            self._ranked = sorted(await self._scored(options), key=lambda each: -each.score)
        best = next((each for each in self._ranked if not checkout.objection(each.candidate)), None)
        if best and sampled and (reply := _written(sampled, self._diagnosis, self._shown)):
            [own] = await self._scored([_Option(0.0, sampled, reply)])
            return best if best.score > own.score else None
        return None if sampled else best

    async def _scored(self, options: Sequence[_Option]) -> list[_Option]:
        replies = [option.reply for option in options]
        scores = await self._model.score(self._prompt, replies) if replies else []
        bonus, prior = self._settings.length_bonus, self._settings.prior
        return [
            option._replace(score=sum(logprobs) + bonus * len(logprobs) + prior * option.score)
            for option, logprobs in zip(options, scores, strict=True)
            if logprobs
        ]


def _options(diagnosis: Diagnosis, shown: Sequence[Suspect], count: int) -> list[_Option]:
    """The baseline's first edits within the shown code, with their log odds against the best."""
    visible = {(suspect.source.path, at) for suspect in shown for at in _shown_lines(suspect)}
    options = (
        _Option(log(weight / diagnosis.edits[0][0]), (edit,), reply)
        for weight, edit in (diagnosis.edits if count else ())
        if (edit.path, edit.start - (edit.start == edit.stop)) in visible
        and diagnosis.parses((edit,))
        and (reply := _written((edit,), diagnosis, shown))
    )
    return list(islice(options, count))


def _written(candidate: Candidate, diagnosis: Diagnosis, shown: Sequence[Suspect]) -> str | None:
    source = diagnosis.sources[candidate[0].path]
    is_one_file = all(edit.path == source.path for edit in candidate)
    return write_reply(source, source.edited(candidate), shown) if is_one_file else None


def _describe(task: Task, diagnosis: Diagnosis, shown: Sequence[Suspect]) -> str:
    problem = _head(task.statement, 4 * _REPORT_CHARS)
    for test, failure in islice(diagnosis.failures.items(), 1):
        problem = f"{short_name(test)} fails:\n{_head(failure, _REPORT_CHARS)}"
    return "\n\n".join(filter(None, [problem, *map(_code, shown)]))


def _code(suspect: Suspect) -> str:
    text, last = [f"# {suspect.source.path}"], suspect.span.start - 1
    numbers = list(suspect.lines)
    for at in _shown_lines(suspect):
        if any(last < other < at for other in numbers):
            text.append("...")
        text.append(suspect.source.lines[at].rstrip())
        last = at
    return "\n".join(text)


def _shown_lines(suspect: Suspect) -> list[int]:
    """Its code without comments. Of a long one: the head, and the most suspect stretch."""
    lines = suspect.lines
    numbers, scores = list(lines), list(lines.values())
    starts = range(max(1, len(numbers) - _MOST_LINES + 1))
    start = max(starts, key=lambda at: sum(score**4 for score in scores[at : at + _MOST_LINES]))
    return sorted({*numbers[:1], *numbers[start : start + _MOST_LINES]})


def _head(text: str, limit: int) -> str:
    text = "\n".join(line for line in text.splitlines() if line.strip())
    return text if len(text) <= limit else f"{text[:limit]} ..."
