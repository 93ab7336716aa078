"""What is known of a job so far, over all its tries, and what may be stored of it."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from patchgym.errors import FaultError
from patchgym.records import Episode, Fault, Grade, Outcome, Submission
from patchgym.rollout.actors import Job

_SCRUBBED = "[secret]"


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds[phase] += time.monotonic() - began

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last `take`."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {phase: round(spent, 4) for phase, spent in seconds.items()}


class Attempt:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.task = job.task  # once staged, as this episode has it
        self.episode = Episode(id=job.id, task_id=job.task.id, sample=job.sample)
        self.submission: Submission | None = None
        self.grade: Grade | None = None
        self.faults: list[Fault] = []
        self.secrets: list[str] = []
        self.clock = Stopwatch()

    @property
    def completion(self) -> str:
        """For reward functions: the agent's answer, or else the text of its last reply."""
        if self.submission and self.submission.text is not None:
            return self.submission.text
        return self.episode.calls[-1].turn[-1].get("content") or ""

    def note(self, error: FaultError) -> None:
        self.faults.append(Fault.of(error))

    def outcome(self) -> Outcome:
        fault = None if self.grade else self.faults[-1]
        outcome = Outcome(
            episode=self.episode,
            submission=self.submission,
            grade=self.grade,
            fault=fault,
            retried=tuple(self.faults[:-1] if fault else self.faults),
            # A lease that cannot confirm its release raises, or adds a note to the first error.
            released=not (fault and (fault.stage == "cleanup" or fault.notes)),
            seconds=self.clock.take(),
        )
        return _scrubbed(outcome, self.secrets) if self.secrets else outcome


def _scrubbed(outcome: Outcome, secrets: Sequence[str]) -> Outcome:
    """Blank the secrets in every text, and keep the token ids, which spell them, out of JSON."""
    text = outcome.model_dump_json()
    for secret in sorted(secrets, key=len, reverse=True):
        spelled = re.escape(json.dumps(secret, ensure_ascii=False)[1:-1])
        text = re.sub(spelled, _SCRUBBED, text, flags=re.IGNORECASE)
    fields = json.loads(text)
    fields["episode"]["ids_withheld"] = True
    return Outcome.model_validate(fields)
