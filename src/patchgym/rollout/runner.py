"""From jobs to outcomes: stage, act, freeze, grade, and try again after a fault."""

import asyncio
import json
import re
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar, cast

from pydantic import Field

from patchgym.agents.attempts import SpendsAttempts
from patchgym.agents.demonstration import demonstration
from patchgym.agents.model import Budgets
from patchgym.chat.messages import user
from patchgym.chat.rows import RowMessages
from patchgym.chat.template import Chat
from patchgym.concurrency import cores, map_bounded
from patchgym.errors import FaultError, faults_as
from patchgym.protocols import AgentProgram, Model, Sandbox
from patchgym.records import Call, Episode, Fault, Grade, Outcome, Submission, Task
from patchgym.rewards.scoring import Scorer, TrainerState
from patchgym.rollout import grade_cache
from patchgym.rollout.actors import Actor, Job, RecordedModel, SamplerActor
from patchgym.rollout.watch import run_agent
from patchgym.settings import Settings
from patchgym.tasks.workbench import Workbench

Result = TypeVar("Result")
OnOutcome = Callable[[Job, Outcome], None]
_SCRUBBED = "[secret]"


class RolloutSettings(Settings):
    concurrency: int = Field(default=32, ge=1)
    """Episodes at once. The sandboxes' capacity bounds it too."""
    gradings: int | None = Field(default=None, ge=1)
    """Gradings that compute at once. By default one for each core here, and no limit elsewhere."""
    cache_grades: bool = True
    """Keep the built-in grader's verdicts in the cache, and test no patch a second time."""
    retries: int = Field(default=2, ge=0)
    """Further attempts after a fault."""
    backoff_s: float = Field(default=1.0, ge=0)
    """The wait before the first retry. It doubles each time."""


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


class _Play:
    """What is known of a job so far, over all its tries."""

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


@dataclass
class _SharedGrade:
    """Equal submissions wait for the first of them to be graded."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    grade: Grade | None = None


class _Slots:
    """Turns at the processor, for gradings. One whose tests only wait lends its turn to another."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._computing: set[object] = set()
        self._queue: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[Callable[[bool], None]]:
        """Gives a function to tell whether the work is waiting. Going on needs no new turn."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def waiting(is_waiting: bool) -> None:
            (self._computing.discard if is_waiting else self._computing.add)(turn)
            self._admit()

        self._queue.append(turn)
        self._admit()
        try:
            await turn
            yield waiting
        finally:
            waiting(True)

    def _admit(self) -> None:
        while self._queue and len(self._computing) < self._count:
            if not (turn := self._queue.popleft()).cancelled():
                self._computing.add(turn)
                turn.set_result(None)


class Player(NamedTuple):
    agent: AgentProgram
    scorer: Scorer


@dataclass
class Runner:
    bench: Workbench
    agent: AgentProgram
    settings: RolloutSettings
    budgets: Budgets
    scorer: Scorer = field(default_factory=lambda: Scorer(()))
    sources: Mapping[str, Player] = field(default_factory=dict)
    """In a mix, each source has its own agent and rewards."""

    def __post_init__(self) -> None:
        settings, sandboxes = self.settings, self.bench.sandboxes
        self.width = min(settings.concurrency, sandboxes.capacity)
        # Tests that fight for this machine's cores would time out through no fault of the patch.
        self.gradings = settings.gradings or (cores() if sandboxes.shares_cores else self.width)
        self._grading = _Slots(self.gradings)
        self._room = asyncio.Semaphore(self.width)  # shared by calls of `run` that overlap
        self.trainer_state = TrainerState()

    def player_of(self, task: Task) -> Player:
        return self.sources.get(task.source or "", Player(self.agent, self.scorer))

    async def run(
        self, jobs: Sequence[Job], actor: Actor, *, on_outcome: OnOutcome | None = None
    ) -> list[Outcome]:
        """One outcome for each job, in order. A fault is an outcome too, and stops nothing."""
        plays = [_Play(job) for job in jobs]
        grades: dict[object, _SharedGrade] = defaultdict(_SharedGrade)
        groups: dict[object, list[_Play]] = {job.group: [] for job in jobs}
        outcomes: dict[str, Outcome] = {}

        def conclude(play: _Play) -> None:
            outcomes[play.job.id] = play.outcome()
            if on_outcome:
                on_outcome(play.job, outcomes[play.job.id])

        async def complete(play: _Play) -> None:
            async with self._room:
                await self.retrying(partial(self._play, play, actor), play.note)
                if play.task.kind != "prompt":
                    await self._grade_once(play, grades)
            if play.task.kind == "prompt" or (
                self.player_of(play.task).scorer and play.episode.calls
            ):
                groups[play.job.group].append(play)
            else:
                conclude(play)

        # In deterministic mode, who shares a batch must not depend on who finished first.
        wave = self.width if actor.deterministic else max(len(plays), 1)
        for start in range(0, len(plays), wave):
            await map_bounded(complete, plays[start : start + wave], self.width)

        # A reward function sees a whole group, so those that have one end only now.
        in_order = [sorted(group, key=lambda each: each.job.sample) for group in groups.values()]
        await map_bounded(partial(self._score, actor), in_order, self.width)
        for play in chain.from_iterable(in_order):
            conclude(play)
        return [outcomes[job.id] for job in jobs]

    async def _play(self, play: _Play, actor: Actor) -> None:
        """Let the agent work in a fresh sandbox, and freeze what it did."""
        task = play.job.task
        if attempts := play.job.attempts:
            attempts.begin()
            task = task.with_own_tests()
        if task.kind == "prompt":
            async with actor.model(play.job, self.budgets) as model:
                answer = await self._act(play, cast(Sandbox, None), model)
            play.submission = Submission(text=answer or "")
            return
        async with AsyncExitStack() as lease:
            async with actor.model(play.job, self.budgets) as model:
                with play.clock.timing("setup"), faults_as("setup"):
                    play.task, sandbox = await lease.enter_async_context(self.staged(task))
                play.secrets += play.task.secrets
                answer = await self._act(play, sandbox, model)
            with play.clock.timing("freeze"):
                submission = await self.bench.freeze(play.task, sandbox, answer)
        play.submission = submission  # only now, with the sandbox confirmed gone

    def staged(self, task: Task) -> AbstractAsyncContextManager[tuple[Task, Sandbox]]:
        """Where the agent stands, with the folders that its program needs."""
        agent = self.player_of(task).agent
        mounts = getattr(agent, "mounts", {})
        if task.kind == "unvalidated":
            return self.bench.example(task, mounts)
        if getattr(agent, "runs_tests", False):
            task = task.with_own_tests()
        return self.bench.staged(task, mounts)

    async def _act(self, play: _Play, sandbox: Sandbox, model: RecordedModel) -> str | None:
        agent = answer_once if play.task.kind == "prompt" else self.player_of(play.task).agent
        if play.job.attempts and isinstance(agent, SpendsAttempts):
            agent = partial(agent.attempt, attempts=play.job.attempts)
        ended, time_s = "fault", self.budgets.time_s
        try:
            with play.clock.timing("agent"):
                answer, ended = await run_agent(agent, play.task, sandbox, model, time_s)
        finally:
            update = {"calls": tuple(model.calls), "tries": tuple(model.tries), "ended": ended}
            play.episode = play.episode.model_copy(update=update)
        return answer

    async def _grade_once(self, play: _Play, grades: Mapping[object, _SharedGrade]) -> None:
        if submission := play.submission:
            if attempts := play.job.attempts:
                play.grade = await asyncio.to_thread(attempts.screen, play.task, submission)
                if play.grade:
                    return
            files = tuple(submission.files.items())
            work = submission.patch, files, submission.text, submission.dropped
            shared = grades[play.task.id, work, *play.secrets]
            async with shared.turn:
                grade = partial(self._grade, play, submission)
                shared.grade = shared.grade or await self.retrying(grade, play.note)
                play.grade = shared.grade

    async def _grade(self, play: _Play, submission: Submission) -> Grade:
        place = None
        if self.settings.cache_grades:
            place = await grade_cache.place_of(self.bench, play.task, submission)
        if place and (grade := grade_cache.recall(place)):
            return grade
        async with self._grading.held() as waiting:
            with play.clock.timing("grade"):
                grade = await self.bench.grade(play.task, submission, waiting)
        if place:
            await asyncio.to_thread(grade_cache.keep, place, grade)
        return grade

    async def _score(self, actor: Actor, group: list[_Play]) -> None:
        group = [
            each
            for each in group
            if (each.submission if each.task.kind == "prompt" else each.grade)
        ]
        if not group:
            return
        texts, episodes = [each.completion for each in group], [each.episode for each in group]
        graded = [each.grade for each in group]
        decode = actor.chat.written if isinstance(actor, SamplerActor) else None
        task, state = group[0].job.task, self.trainer_state
        score = partial(
            self.player_of(task).scorer.score, task, texts, episodes, graded, decode, state
        )
        grades = await self.retrying(score, *(each.note for each in group))
        for play, grade in zip_longest(group, grades or ()):
            play.grade = grade

    async def demonstrate(self, chat: Chat, task: Task) -> list[Call]:
        """The calls of an episode that applies the gold patch, or none if the agent cannot."""

        async def once() -> list[Call]:
            async with self.staged(task) as (staged, sandbox):
                agent = self.player_of(task).agent
                return await demonstration(agent, staged, sandbox, chat, self.budgets)

        faults: list[FaultError] = []
        if (calls := await self.retrying(once, faults.append)) is None:
            raise faults[-1]
        return calls

    async def retrying(
        self, work: Callable[[], Awaitable[Result]], *told: Callable[[FaultError], None]
    ) -> Result | None:
        """None if every try ends in a fault."""
        for tries in range(self.settings.retries + 1):
            if tries:
                await asyncio.sleep(self.settings.backoff_s * 2 ** (tries - 1))
            try:
                return await work()
            except FaultError as error:
                for tell in told:
                    tell(error)
        return None


async def answer_once(task: Task, sandbox: Sandbox, model: Model) -> str:
    """The agent of plain prompts. It never touches the sandbox."""
    messages = RowMessages(task.messages or [user(task.brief)], task.template_arguments)
    return (await model.chat(messages, tools=task.template_arguments.get("tools", ()))).text


def _scrubbed(outcome: Outcome, secrets: Sequence[str]) -> Outcome:
    """Blank the secrets in every text, and keep the token ids, which spell them, out of JSON."""
    text = outcome.model_dump_json()
    for secret in sorted(secrets, key=len, reverse=True):
        spelled = re.escape(json.dumps(secret, ensure_ascii=False)[1:-1])
        text = re.sub(spelled, _SCRUBBED, text, flags=re.IGNORECASE)
    fields = json.loads(text)
    fields["episode"]["ids_withheld"] = True
    return Outcome.model_validate(fields)
