"""What is known of a job so far, over all its tries."""

from patchgym.errors import FaultError
from patchgym.records import Episode, Fault, Grade, Outcome, Submission
from patchgym.rollout.actors import Job
from patchgym.rollout.stopwatch import Stopwatch
from patchgym.rollout.trust import scrub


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
        return scrub(outcome, self.secrets)
