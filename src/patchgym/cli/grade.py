"""`patchgym grade`: one patch, or a file of predictions."""

import logging
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.bench import RecipeFlag, on_bench
from patchgym.cli.output import JsonFlag, SetFlag, WorkersFlag, finish
from patchgym.cli.tasks import FileArgument
from patchgym.errors import FaultError, InputError

if TYPE_CHECKING:
    from patchgym.grading.predictions import Prediction
    from patchgym.records import Grade, Task
    from patchgym.tasks.store import TaskFile
    from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
def grade(
    file: FileArgument,
    task_id: Annotated[str | None, typer.Argument(help="The task that the patch is for.")] = None,
    patch: Annotated[
        Path | None, typer.Argument(help="A unified diff, or - for standard input.")
    ] = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Grade SWE-bench predictions: instance_id, model_patch.")
    ] = None,
    workers: WorkersFlag = None,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Grade a patch against a task's buggy tree, as training would."""
    from patchgym.grading.predictions import read_patch, read_predictions
    from patchgym.tasks.store import TaskFile

    if task_id is not None and patch is not None and predictions is None:
        one = partial(_grade, task=TaskFile(file).get(task_id), patch=read_patch(patch))
        result = on_bench(one, overrides, recipe, every_status=True)
        lines = [f"{task_id}: {result.reason}, reward {result.reward:g}", result.detail]
        lines += [f"does not count: {path}" for path in result.dropped]
        text = "\n".join(filter(None, lines))
        finish({"task_id": task_id, **result.model_dump()}, text, as_json=as_json)
    elif task_id is None and predictions is not None:
        rows = read_predictions(predictions)
        each = partial(_grade_all, tasks=TaskFile(file), rows=rows, workers=workers)
        _report(on_bench(each, overrides, recipe, every_status=True), as_json)
    else:
        raise InputError("give either TASK_ID and PATCH, or --predictions FILE")


async def _grade(bench: "Workbench", task: "Task", patch: bytes) -> "Grade":
    from patchgym.records import Submission

    if task.kind in ("flag", "prompt"):
        raise InputError(f"{task.id} is a {task.kind} task, which takes no patch")
    return await bench.grade(task, Submission(patch=patch))


async def _grade_all(
    bench: "Workbench", tasks: "TaskFile", rows: "list[Prediction]", workers: int | None
) -> list[dict[str, Any]]:
    from patchgym.concurrency import cores, map_bounded

    async def grade_row(row: "Prediction") -> dict[str, Any]:
        if row.problem:
            return {"skipped": f"{row.place}: {row.problem}"}
        try:
            result = await _grade(bench, tasks.get(row.task_id), row.patch)
        except InputError as error:
            return {"task_id": row.task_id, "skipped": f"{row.place}: {error}"}
        except FaultError as fault:
            return {"task_id": row.task_id, "fault": str(fault)}
        log.info("%s: %s", row.task_id, result.reason)
        return {"task_id": row.task_id, **result.model_dump()}

    return await map_bounded(grade_row, rows, workers or cores())


def _report(results: list[dict[str, Any]], as_json: bool) -> None:
    skipped = [result["skipped"] for result in results if "skipped" in result]
    if len(skipped) == len(results):
        raise InputError(f"no prediction can be graded. {skipped[0]}")
    faults = [f"{result['task_id']}: {result['fault']}" for result in results if "fault" in result]
    reasons = Counter(result["reason"] for result in results if "reason" in result)
    counts = {"resolved": reasons["resolved"], "graded": reasons.total()}
    counts |= {"faults": len(faults), "skipped": len(skipped)}
    lines = [f"{reasons['resolved']} of {reasons.total()} graded predictions resolve their task"]
    lines += [f"  {count} {reason}" for reason, count in reasons.most_common()]
    lines += [f"not graded: {problem}" for problem in (*faults, *skipped)]
    finish({**counts, "reasons": reasons, "results": results}, "\n".join(lines), as_json=as_json)
    if faults:
        raise typer.Exit(FaultError.exit_status)
