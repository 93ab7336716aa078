"""A stored episode as the page shows it: without token ids, and without most passing tests."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from patchgym.runs.folder import LogRecord

_TESTS_OF_A_STATUS = 50
_OF_A_CALL = ("turn", "continues", "finish", "policy_version", "unparsed")


def readable(row: LogRecord) -> dict[str, Any]:
    outcome = row["outcome"]
    grade, submission = outcome["grade"] or {}, outcome["submission"] or {}
    counts: Counter[str] = Counter()
    tests = []
    for name, status in grade.get("tests", {}).items():
        counts[status] += 1
        if counts[status] <= _TESTS_OF_A_STATUS:
            tests.append([name, status])
    calls = []
    for call in outcome["episode"]["calls"]:
        counted = [call["repeats"] + len(call["prompt_ids"]), len(call["sampled_ids"])]
        kept = {key: call.get(key) for key in _OF_A_CALL}
        calls.append(kept | {"tokens": call["usage"] or counted})
    return {
        "place": row.get("cluster"),
        "calls": calls,
        "tries": outcome["episode"].get("tries", []),
        "submission": submission,
        "detail": grade.get("detail"),
        "shaping": grade.get("shaping"),
        "tests": tests,
        "test_counts": counts,
        "faults": [*outcome["retried"], *filter(None, [outcome["fault"]])],
        "seconds": outcome["seconds"],
    }


def searchable(body: dict[str, Any]) -> str:
    """The bug's file and function, the replies, the work, and the tests that did not pass.

    Prompts and passing tests are much the same in all episodes, so they would find them all.
    """
    replies = [{**call["turn"][-1], "role": None} for call in body.get("calls", ()) if call["turn"]]
    tests = [name for name, status in body.get("tests", ()) if status not in ("passed", "not_run")]
    others = [body.get(key) for key in ("place", "submission", "detail", "faults", "tries")]
    return "\n".join(_strings([replies, tests, others])).lower()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
