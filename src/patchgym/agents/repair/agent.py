"""An agent that a small model can learn: see the failure and the suspects, edit, test, go on."""

import asyncio
import logging
from collections.abc import Sequence

from pydantic import Field

from patchgym.agents.attempts import Attempts
from patchgym.agents.fixes import trusted_changes
from patchgym.agents.repair.checkout import Checkout, Diagnoses, Diagnosis
from patchgym.agents.repair.localisation import Suspect
from patchgym.agents.repair.prompts import code_of, feedback, first_prompt
from patchgym.agents.repair.ranking import Ranking, RankingSettings, listed_options, reply_for
from patchgym.agents.repair.replies import read_reply, write_reply
from patchgym.agents.repair.source import Source
from patchgym.chat.messages import assistant
from patchgym.languages.registry import language_of
from patchgym.protocols import Model, Sandbox
from patchgym.records import Message, Task, Try, derive_seed

log = logging.getLogger(__name__)

_MOST_PAGES = 3
_WRONG_TRIES = 8


class RepairAgent:
    class Settings(RankingSettings):
        tries: int = Field(default=4, ge=1)
        """Model calls in an episode. Each is followed by at most one run of the tests."""
        suspects: int = Field(default=3, ge=1)
        """The most functions that are shown."""
        code_chars: int = Field(default=1600, ge=1)
        """No further function is shown that would take the code past this."""
        recoveries: float = Field(default=0.25, ge=0, le=1)
        """The share of demonstrations that follow a wrong first try, which is not trained on."""

    runs_tests = True

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()
        self.diagnoses = Diagnoses()
        self._asked_to_rank = bool(
            self.settings.model_fields_set & RankingSettings.model_fields.keys()
        )

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> None:
        """Without ranking, so that a reward is earned by the tokens that are trained on."""
        await self._play(task, sandbox, model, Attempts(self.settings.tries), ranks=False)

    async def attempt(self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts) -> None:
        ranks = bool(self.settings.ranked) and model.can_score
        if self._asked_to_rank and self.settings.ranked and not ranks:
            self._asked_to_rank = False  # once is enough
            log.warning("edits are not ranked: only the embedded sampler can, and not under Ray")
        await self._play(task, sandbox, model, attempts, ranks=ranks)

    async def _play(
        self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts, *, ranks: bool
    ) -> None:
        diagnosis = await self._diagnosis(task, sandbox)
        checkout = Checkout(task, sandbox, diagnosis, attempts, model.note)
        shown = self._shown(diagnosis, attempts.episodes)
        messages = first_prompt(task, diagnosis, shown)
        ranking = None
        if ranks:
            fresh = Ranking(self.settings, tuple(messages), diagnosis, shown)
            ranking = attempts.memory.setdefault(messages[-1]["content"], fresh)
            await ranking.add_samples(model)
        for _ in range(self.settings.tries):
            reply = await model.chat(messages)
            said, candidate = reply.message, read_reply(reply.text, shown)
            if not candidate:
                model.note_unparsed(reply)
            report = checkout.objection(candidate) if candidate else "That fits no line shown."
            better = None
            if ranking:
                await ranking.add(model, [candidate] if candidate else [])
                better = await ranking.best(model, checkout.has_tested)
            if better and candidate and not report:
                own = reply_for(candidate, diagnosis, shown)  # without one, it has no rank
                better = better if own not in (None, better.reply) else None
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
            messages += [said, feedback(report or "")]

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
        options = await asyncio.to_thread(listed_options, diagnosis, shown, _WRONG_TRIES)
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
            chars = sum(len(code_of(each)) for each in (*pages[-1], suspect))
            is_full = len(pages[-1]) == self.settings.suspects or chars > self.settings.code_chars
            if pages[-1] and is_full:
                pages.append([])
            pages[-1].append(suspect)
        later = pages[1:_MOST_PAGES]
        return later[episode // 2 % len(later)] if later and episode % 2 else pages[0]
