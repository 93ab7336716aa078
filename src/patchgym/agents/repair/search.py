"""The baseline that uses no model: generic single edits at the suspect lines, likeliest first."""

import asyncio
from dataclasses import replace

from pydantic import Field

from patchgym import settings
from patchgym.agents.attempts import Attempts
from patchgym.agents.repair.checkout import Checkout, Diagnoses, Diagnosis
from patchgym.agents.repair.localisation import Suspect
from patchgym.protocols import Model, Sandbox
from patchgym.records import Task


class Search:
    class Settings(settings.Settings):
        tries: int = Field(default=4, ge=1)
        """The most candidates that it tests, where no number of attempts is given."""
        use_hint: bool = False
        """Look only where the task's hint points, to stand beside an agent that is told so."""

    runs_tests = True
    needs_model = False

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()
        self.diagnoses = Diagnoses()

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> None:
        await self.attempt(task, sandbox, model, Attempts(self.settings.tries))

    async def attempt(self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts) -> None:
        diagnosis = await self.diagnoses.of(task, sandbox)
        if self.settings.use_hint:
            diagnosis = _hinted(diagnosis, task)
        checkout = Checkout(task, sandbox, diagnosis, attempts, model.note)
        singles = ((edit,) for _, edit in await asyncio.to_thread(lambda: diagnosis.edits))
        untried = (candidate for candidate in singles if not checkout.objection(candidate))
        while attempts.left and (candidate := checkout.combination() or next(untried, None)):
            if (await checkout.test(candidate, "a generic edit")).passed:
                return


def _hinted(diagnosis: Diagnosis, task: Task) -> Diagnosis:
    place = task.location
    if task.hint == "none" or place is None or place.file not in diagnosis.sources:
        return diagnosis
    inside = [suspect for suspect in diagnosis.suspects if suspect.source.path == place.file]
    if task.hint != "file" and (bounds := place.function_lines or place.lines):
        inside = [each for each in inside if each.name == place.function]
        if task.hint == "line" or not inside:
            marked = place.lines if task.hint == "line" else None
            inside = [
                Suspect.at(diagnosis.sources[place.file], place.function or "", bounds, marked)
            ]
    return replace(diagnosis, suspects=inside or diagnosis.suspects)
