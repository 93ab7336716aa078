"""Runs a script that writes a reward, as `tests/test.sh` does in a Harbor task."""

import json
import math
import shlex

from patchgym.errors import FaultError
from patchgym.languages.runs import Observation, TestJob, execute, tail
from patchgym.protocols import Sandbox

PUBLISHED = "/logs/artifacts"
"""Harbor hands this folder to a separate verifier, besides the declared artifacts."""

# Harbor prefers reward.json. But the code under test may write one for a script that knows of
# none, so it loses to a later reward.txt unless the tests name it.
_COMMAND = """\
{clear}
[ ! -d "$tools/root" ] || cp -R "$tools/root/." / || (($? < 128))
mkdir -p /tests /logs/verifier
[ ! -d "$tools/tests" ] || cp -R "$tools/tests/." /tests
rm -rf "$box" /logs/verifier/reward.txt /logs/verifier/reward.json
named=$(grep -rlsF reward.json /tests) || (($? < 128))
echo started
({exports}exec bash /tests/test.sh {options}) >&2 </dev/null || status=$?
cd /logs/verifier
later=$(find reward.json -newercc reward.txt 2>/dev/null) || :
[ ! -f reward.txt ] || [ "$named$later" ] || rm -rf reward.json
for file in reward.json reward.txt; do
  if [ -f $file ]; then head -c 65536 $file; break; fi
done
exit "${{status-0}}"
"""


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    plan = job.task.tests
    files, clear, exports = plan.files, "", ""
    if plan.environment:  # its image holds the tests, and a submitted folder replaces its own
        files, exports = {}, plan.files.get("env.sh", b"").decode()
        for place in plan.artifacts:
            if any(path.startswith(f"{place}/") for path in job.artifacts):
                clear += f"find {shlex.quote(place)} -mindepth 1 -delete 2>/dev/null || :\n"
    elif "test.sh" not in files:
        raise FaultError("grader", "the task has no test.sh among its tests' files")
    tools = {f"tests/{path}": data for path, data in files.items()}
    tools |= {f"root{path}": data for path, data in job.artifacts.items()}
    command = _COMMAND.format(clear=clear, exports=exports, options=shlex.join(plan.options))
    result = await execute(sandbox, job, command, tools)
    if not result.stdout.startswith(b"started\n"):
        raise FaultError("grader", f"the test script did not start: {tail(result.stderr)}")
    reward = _read_reward(result.stdout.removeprefix(b"started\n"))
    ended = "crashed" if reward is None else "finished"
    return Observation.of(result, ended=ended, reward=reward)


def _read_reward(text: bytes) -> float | None:
    """A number, or a JSON object of numbers: its `reward`, or else their mean."""
    try:
        value = json.loads(text) if b"{" in text else {"reward": text.decode("utf-8-sig")}
        parts = [value["reward"]] if "reward" in value else list(value.values())
        reward = sum(map(float, parts)) / len(parts)
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None
    return reward if math.isfinite(reward) else None
