"""Runs a script that writes a reward, as `tests/test.sh` does in a Harbor task."""

import json
import math
import shlex

from patchgym.errors import FaultError
from patchgym.languages.runs import Observation, TestJob, execute, tail
from patchgym.protocols import Sandbox

_COMMAND = """\
[ ! -d "$tools/root" ] || cp -R "$tools/root/." / || (($? < 128))
mkdir -p /tests /logs/verifier
cp -R "$tools/tests/." /tests
rm -rf "$box" /logs/verifier/reward.txt /logs/verifier/reward.json
echo started
bash /tests/test.sh {options} >&2 </dev/null || status=$?
for file in /logs/verifier/reward.txt /logs/verifier/reward.json; do
  if [ -f $file ]; then head -c 65536 $file; break; fi
done
exit "${{status-0}}"
"""


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    plan = job.task.tests
    if "test.sh" not in plan.files:
        raise FaultError("grader", "the task has no test.sh among its tests' files")
    tools = {f"tests/{path}": data for path, data in plan.files.items()}
    tools |= {f"root{path}": data for path, data in job.artifacts.items()}
    result = await execute(sandbox, job, _COMMAND.format(options=shlex.join(plan.options)), tools)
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
