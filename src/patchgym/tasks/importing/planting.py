"""Plants bugs in a dataset's right programs."""

import logging
from collections.abc import Sequence

from patchgym.concurrency import cores, map_bounded
from patchgym.environments.cache import key_of
from patchgym.errors import InputError
from patchgym.progress import Journal
from patchgym.records import Task
from patchgym.tasks.importing.reasons import Skip
from patchgym.tasks.importing.settings import ImportSettings
from patchgym.tasks.make import MakeSettings, plant_in
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)


async def plant_in_programs(
    programs: Sequence[Task], bench: Workbench, settings: ImportSettings, journal: Journal
) -> list[list[Task] | Skip]:
    """For each program, its validated tasks or why it has none."""
    bugs = settings.bugs or 1
    make = MakeSettings(
        seed=settings.seed,
        hint=settings.hint,
        kinds=settings.kinds or None,
        limit=bugs,
        per_function=bugs,
        workers=1,
    )
    # Built first, so that an environment that cannot be built is not blamed on every program.
    installed = await bench.environment_digest(programs[0])
    journal.rests_on({"the digest of Python and the installed packages": installed})
    journal.rests_on(make.model_dump(mode="json"))

    async def plant(position: int) -> list[Task] | Skip:
        program = programs[position]
        if (key := key_of(program.model_dump_json())) not in journal.results:
            try:
                planted = await plant_in(program, bench, make)
                journal.add(key, [_finished(task, program) for task in planted])
            except InputError as error:
                journal.add(key, " ".join(str(error).splitlines()[:2]))  # not its remedy
        result = journal.results[key]
        made = 0 if isinstance(result, str) else len(result)
        log.info("[%d/%d] %s: %d planted", position + 1, len(programs), program.id, made)
        if isinstance(result, str):
            return Skip("tests_fail", result)
        return list(map(Task.model_validate, result)) or Skip("no_bug_caught", program.id)

    return await map_bounded(plant, range(len(programs)), cores())


def _finished(task: Task, program: Task) -> dict[str, object]:
    """Each task shows the rest of its program right, so all of them stay in one split."""
    problem = program.statement and f"\n\nThe code was written for this: {program.statement}"
    update = {"statement": task.statement + problem, "split": program.split}
    return task.model_copy(update=update).model_dump(mode="json", exclude_defaults=True)
