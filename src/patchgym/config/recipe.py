"""The recipe: everything that defines a run, checked before anything loads."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from patchgym import plugins
from patchgym.algorithms.base import Algorithm, TrainSettings
from patchgym.algorithms.dpo import DpoSettings
from patchgym.algorithms.grpo import GrpoSettings
from patchgym.algorithms.ppo import PpoSettings
from patchgym.config.recipe_file import read_tables
from patchgym.data.tasks import DataSettings
from patchgym.errors import InputError
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.models.settings import ModelSettings
from patchgym.overrides import Overrides, apply_overrides
from patchgym.plugins import Choice
from patchgym.records import Hint, Split, Task
from patchgym.rewards.scoring import RewardChoice
from patchgym.rollout.setup import AgentChoice, EpisodeSettings, SamplerChoice, needs_model
from patchgym.runs.folder import RunFolder
from patchgym.runs.sinks import LoggingSettings
from patchgym.sampling.choosing import chosen_sampler
from patchgym.sampling.vllm.settings import without_learner
from patchgym.settings import Settings, plain_key, suggest
from patchgym.tasks.selection import Selection
from patchgym.tasks.store import TaskFile

log = logging.getLogger(__name__)

_any_case = BeforeValidator(lambda name: name if ":" in str(name) else str(name).lower())


class TaskSettings(Settings):
    path: str | None = None
    """A tasks file, from `tasks make`, `mine`, `import` or `examples`."""
    show_tests: bool = False
    """Give the agent even the tests that a task adds for grading, such as a mined fix's."""
    hint: Hint | None = None
    """How much of the bug's location the agent is told. By default, each task's own level."""
    require_controls: bool = False
    """Run every task's controls before the first step, and refuse to train if any fails."""
    allow_changed_environments: bool = False
    """Resume even if an environment or image is not the one that the run started with."""

    def of(
        self, tasks: TaskFile, *splits: str, examples: bool = False, source: str | None = None
    ) -> Selection:
        hint, shows = self.hint, self.show_tests
        return Selection.of(
            tasks, *splits, hint=hint, show_tests=shows, examples=examples, source=source
        )


class SourceSettings(Settings):
    name: str = Field(pattern=r"^[\w-]+$")
    """What its results are reported under."""
    weight: float = Field(1.0, gt=0, allow_inf_nan=False)
    """Its share of the draws, against the weights of the others."""
    tasks: TaskSettings = TaskSettings()
    """Its tasks file: `path`, `hint` and `show_tests`, as in `[tasks]`."""
    data: DataSettings = DataSettings()
    """Or its dataset, as in `[data]`."""
    agent: AgentChoice | None = None
    """By default the recipe's."""
    rewards: tuple[RewardChoice, ...] | None = None
    """By default the recipe's."""

    def tables(self, shared: TaskSettings) -> dict[str, Any]:
        """What it replaces in the recipe."""
        tasks = shared.model_copy(update=self.tasks.model_dump(exclude_defaults=True))
        own = {"tasks": tasks, "data": self.data, "agent": self.agent, "rewards": self.rewards}
        return {"mix": ()} | {key: table for key, table in own.items() if table is not None}


class TaskSamplerChoice(Choice):
    name: str = "shuffled"
    """`shuffled`, `adaptive`, or a plugin."""


class GuidanceSettings(Settings):
    sft_weight: float = Field(0.0, ge=0)
    """Where a whole group fails, add an SFT loss of this weight on its gold patch."""
    hints: bool = False
    """Raise a task's hint by a level when its whole group fails, and lower it when half pass."""


class WarmStartSettings(Settings):
    steps: int = Field(0, ge=0)
    """Steps of SFT on the gold patches, before RL."""
    batch_size: int = Field(8, ge=1)
    """Tasks in a step."""
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=1e-4)


class EvalSettings(Settings):
    split: Split | None = None
    """The held-out tasks. By default `validation`, or `test` in a file that has no other."""
    every: int | None = Field(None, ge=1)
    """Steps between evaluations. There is one at the start and one at the end in any case."""
    limit: int | None = Field(None, ge=0)
    """Score only this many tasks, always the same ones. 0 turns evaluation off."""
    samples: int = Field(1, ge=1)
    """Episodes for each task."""
    attempts: int | None = Field(None, ge=1)
    """Play each as `fix` does: until a patch passes, or this many have been tested."""
    temperature: float | None = Field(None, ge=0)
    """By default that of training. 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling, which is harmless here."""
    keep_best: bool = False
    """The run's model is that of the step with the best validation score, and not the last."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row that do not beat the best."""


class ClusterSettings(Settings):
    ray: str | None = None
    """The address of a running Ray cluster, or `auto`. Unset, processes come from torchrun."""
    nodes: int = Field(1, ge=1)
    """Machines that train, this one among them."""
    ranks_per_node: int = Field(1, ge=1)
    """Devices on each machine."""
    sampler_nodes: int = Field(0, ge=0)
    """Further machines that only sample. With 0, those that train also sample."""
    episode_workers: int = Field(0, ge=0)
    """Processes that run agents and gradings. With 0, this process does."""
    env: tuple[str, ...] = ("PATCHGYM_",)
    """Variables that workers get: names, and prefixes that end in `_` or `*`."""

    @model_validator(mode="after")
    def _needs_ray(self) -> Self:
        if not self.ray and self.model_dump(exclude_defaults=True).keys() - {"ray"}:
            raise ValueError('these settings are for Ray; add ray = "auto", or remove them')
        return self


class Recipe(EpisodeSettings):
    model_config = ConfigDict(extra="allow")  # an algorithm may have a table of its own

    algorithm: Annotated[str, _any_case] = "grpo"
    """`grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, `rloo`, `maxrl`, `distill`, `ppo`, `sft`, `dpo`,
    `reward`, or a plugin. A table of the same name holds its [settings](algorithms.md)."""
    seed: int = 0
    """Every random choice derives from it."""
    deterministic: bool = False
    """Sample in sorted rounds, so that a resumed run is bit for bit the uninterrupted one."""
    model: ModelSettings = ModelSettings()
    tasks: TaskSettings = TaskSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    grpo: GrpoSettings = GrpoSettings()
    dpo: DpoSettings = DpoSettings()
    ppo: PpoSettings = PpoSettings()
    learner: LearnerSettings = LearnerSettings()
    sampler: SamplerChoice = SamplerChoice()
    """What draws the tokens."""
    eval: EvalSettings = EvalSettings()
    cluster: ClusterSettings = ClusterSettings()
    logging: LoggingSettings = LoggingSettings()
    task_sampler: TaskSamplerChoice = TaskSamplerChoice()
    """What draws the tasks."""
    guidance: GuidanceSettings = GuidanceSettings()
    """Help on tasks that always fail. Evaluation never gets it."""
    mix: tuple[SourceSettings, ...] = ()
    """Several tasks files and datasets, in place of `tasks.path` and `data`."""

    @property
    def sources(self) -> dict[str, Self]:
        """The recipe as it would be with only that source."""

        return {each.name: self.model_copy(update=each.tables(self.tasks)) for each in self.mix}

    @property
    def parts(self) -> list[Self]:
        """Its sources, or else itself."""
        return list(self.sources.values()) or [self]

    @property
    def for_repairs(self) -> Self:
        """A mix stands for its first source with a tasks file."""
        return next((own for own in self.parts if own.tasks.path), self)

    @property
    def data_names(self) -> list[str]:
        """Its tasks files and datasets."""
        return [own.tasks.path or own.data.source or "" for own in self.parts]

    @property
    def has_tasks_file(self) -> bool:
        return any(own.tasks.path for own in self.parts)

    @property
    def longest_row(self) -> int:
        return max(own.data.max_length for own in self.parts)

    def max_length_of(self, task: Task) -> int:
        return next((own for own in self.mix if own.name == task.source), self).data.max_length

    @property
    def needs_rewards(self) -> bool:
        return algorithm_named(self.algorithm).needs_rewards

    def build_algorithm(self) -> Algorithm:
        """It may load a plugin, so never ask it of a recipe that is read from a run folder."""
        kind = algorithm_named(self.algorithm)
        tables = {plain_key(key): value for key, value in self}
        table = tables.get(kind.table, {})
        table = table.model_dump(exclude_unset=True) if isinstance(table, Settings) else table
        return kind(kind.Settings.check(table, kind.table), self.train)

    @property
    def is_rl(self) -> bool:
        return algorithm_named(self.algorithm).takes == "rollouts"

    @property
    def has_episodes(self) -> bool:
        return self.is_rl or self.has_tasks_file

    def training_tasks(self, tasks: TaskFile, source: str | None = None) -> Selection:
        return self._of(tasks, source, "train", examples=not self.is_rl)

    def warm_start_tasks(self, tasks: TaskFile, source: str | None = None) -> Selection:
        found = self._of(tasks, source, "train", examples=True)
        return found.of_kind("repair", "flag", "unvalidated")

    def held_out_tasks(self, tasks: TaskFile) -> Selection:
        """Each source of a mix has its own split, and `eval.limit` to itself."""
        splits = [self.eval.split] if self.eval.split else ["validation", "test"]
        names: list[str | None] = [source.name for source in self.mix]
        parts = [self._of(tasks, name, *splits).evenly(self.eval.limit) for name in names or [None]]
        return replace(parts[0], positions=[at for part in parts for at in part.positions])

    def _of(
        self, tasks: TaskFile, source: str | None, *splits: str, examples: bool = False
    ) -> Selection:
        # The tasks file of a mix has been written with each source's hint.
        settings = TaskSettings() if self.mix else self.tasks
        return settings.of(tasks, *splits, examples=examples, source=source)

    def hint_on(self, tasks: TaskFile) -> str | None:
        hint = None if self.mix else self.tasks.hint
        return Selection.of(tasks, "all", hint=hint, examples=True).hints()

    def steps_on(self, tasks: TaskFile) -> int:
        if self.train.steps is not None:
            return self.train.steps
        return math.ceil(
            self.train.epochs * len(self.training_tasks(tasks)) / self.train.batch_size
        )

    @property
    def gap_limit(self) -> float:
        return self.train.max_logprob_gap or (0.01 if self.model.dtype == "float32" else 0.25)

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    @classmethod
    def stored_in(cls, folder: RunFolder, *, first: bool = False) -> Self:
        """The run's latest recipe, or the one that it began with."""
        if folder.kind != "train":
            raise InputError(f"{folder.path} holds an evaluation; name a training run")
        return cls.check(folder.recipe if first else folder.latest_recipe(), str(folder.path))

    def _refuse_what_cannot_be_honoured(self) -> None:
        algorithm, name, rl = self.build_algorithm(), self.algorithm, self.is_rl
        others = {algorithm_named(each).table for each in plugins.BUILT_IN["algorithm"]} - {""}
        for key in self.model_extra or ():
            if plain_key(key) not in (algorithm.table, *others):
                known = {*type(self).model_fields, algorithm.table} - {""}
                raise ValueError(f"unknown key {key!r}; {suggest(key, known)}")
        for key, table in self:
            if plain_key(key) in others - {algorithm.table} and (
                table.model_dump(exclude_defaults=True) if isinstance(table, Settings) else table
            ):
                log.warning("[%s] has no effect, because the algorithm is %s", key, name)
        if self.mix:
            self._check_mix()
        else:
            self._check_source()
        if self.warm_start.steps and not self.has_tasks_file:
            raise ValueError("warm_start learns from tasks' fixes; for data, run sft first")
        if self.guidance != GuidanceSettings() and not (rl and self.has_tasks_file):
            raise ValueError("guidance is for RL on a tasks file; remove it")
        agents = {own.agent.name.lower() for own in self.parts if own.tasks.path}
        if self.guidance.hints and agents == {"repair"}:
            raise ValueError("guidance.hints: the agent repair reads none; use guidance.sft_weight")
        rewarded = rl and any(own.tasks.path or own.rewards for own in self.parts)
        if self.task_sampler.name.lower() == "adaptive" and not rewarded:
            raise ValueError(f"task_sampler.name: {name} has no rewards to adapt to; remove it")
        if (self.eval.keep_best or self.eval.patience) and not (
            self.eval.every and self.eval.limit != 0
        ):
            raise ValueError(
                "eval.keep_best and eval.patience compare evaluations; set eval.every, and an "
                "eval.limit other than 0"
            )
        if algorithm.teacher and self.sampling.temperature != 1:
            log.warning(
                "a teacher scores at temperature 1, so the student learns to match it only at its "
                "own of %g. Set sampling.temperature = 1 unless you will use it so",
                self.sampling.temperature,
            )
        if self.eval.attempts and not all(own.tasks.path for own in self.parts):
            raise ValueError("eval.attempts counts patches, so it is for tasks; use eval.samples")
        if self.eval.attempts and self.cluster.episode_workers:
            raise ValueError("eval.attempts does not work with cluster.episode_workers; remove one")
        if self.deterministic and self.cluster.ray:
            raise ValueError("deterministic: Ray does not keep the order of calls; remove one")
        algorithm.check()
        if self.deterministic and self.train.max_staleness:
            raise ValueError(
                "deterministic: with train.max_staleness, timing decides which version samples "
                "a call; remove one"
            )
        if rl and self.sampling.top_p < 1:
            raise ValueError(
                "sampling.top_p: the trainer cannot see which tokens the sampler cut off, so the "
                "RL ratio would be biased. Remove it; eval.top_p is harmless"
            )
        if rl and self.sampling.temperature == 0:
            raise ValueError(
                "sampling.temperature: RL learns from variety, so set it above 0; "
                "eval.temperature may be 0"
            )
        if self.model.lora.dropout and not algorithm.allows_dropout:
            raise ValueError(
                f"model.lora.dropout: {name} compares log-probs of two passes, and "
                "dropout would bias their ratio. Remove it"
            )

    def _check_source(self) -> None:
        name, takes = self.algorithm, algorithm_named(self.algorithm).takes
        if self.tasks.path and self.data.source:
            raise ValueError("tasks.path and data are both set; remove one")
        if not (self.data.source or (self.tasks.path and takes != "pairs")):
            either = "" if takes == "pairs" else "tasks.path to a tasks file, or "
            raise ValueError(f"{name} has nothing to train on; set {either}data.path to a dataset")
        if self.is_rl and self.data.source and self.needs_rewards and not self.rewards:
            raise ValueError('prompts need a reward; add [[rewards]] with, say, name = "accuracy"')
        if self.rewards and not self.has_episodes:
            raise ValueError(f"rewards: {name} uses none; remove them")

    def _check_mix(self) -> None:
        if self.tasks.path or self.data.model_dump(exclude_defaults=True):
            raise ValueError("with a mix, tasks.path and data belong to its sources; move them")
        if len(self.sources) < len(self.mix):
            raise ValueError("mix: two sources have the same name; rename one")
        if not self.is_rl and len({bool(source.tasks.path) for source in self.mix}) > 1:
            raise ValueError(f"mix: {self.algorithm} takes tasks files or datasets, and not both")
        for source, alone in zip(self.mix, self.sources.values(), strict=True):
            try:
                if source.agent and not source.tasks.path:
                    raise ValueError("agent: a dataset's prompts are answered once; remove it")
                if source.tasks.require_controls or source.tasks.allow_changed_environments:
                    raise ValueError("tasks: only path, hint and show_tests are a source's own")
                alone._check_source()
                alone._check_plugins()
            except (ValueError, InputError) as error:
                raise ValueError(f"mix, {source.name}: {error}") from error

    @classmethod
    def ready(cls, tables: object, where: str) -> Self:
        """Checked as a whole, and with every part that it names found, though not started."""
        recipe = cls.check(tables, where)
        if recipe.sampler.name.lower() == "auto":
            embedded = recipe.deterministic or recipe.train.max_staleness > 0
            machine = recipe.model.device, recipe.budgets.context
            sampler = chosen_sampler(recipe.sampler, *machine, needs_embedded=embedded)
            recipe = recipe.model_copy(update={"sampler": sampler})
        try:
            recipe = recipe.model_copy(update={"train": recipe.build_algorithm().train})
            recipe._refuse_what_cannot_be_honoured()
            recipe._check_plugins()
        except (ValueError, InputError) as error:
            raise InputError(f"{where}: {error}") from error
        return recipe

    def _check_plugins(self) -> None:
        named: list[tuple[plugins.Kind, Choice | None]] = [
            ("agent", self.agent),
            ("grader", self.grader),
            ("sandbox", self.sandbox),
            ("sampler", self.sampler),
            ("task_sampler", self.task_sampler),
            *(("reward", reward) for reward in self.rewards if reward.function is None),
        ]
        for kind, choice in named:
            if choice:
                plugins.settings_of(kind, choice)
        if not needs_model(self.agent):
            raise InputError(
                f"agent.name: {self.agent.name} calls no model, so nothing can be trained through "
                f"it. Train the agent repair, and score this one with eval --agent"
            )
        if self.model.family:
            plugins.find("family", self.model.family)
        apart = without_learner(self.sampler) if self.cluster.sampler_nodes else self.sampler
        sampler = plugins.settings_of("sampler", apart)
        if self.train.max_staleness and getattr(sampler, "sleeps", False):
            raise InputError(
                "train.max_staleness: a colocated sampler sleeps during each update, so no episode "
                "could go on. Give it devices of its own with sampler.devices, sampler.urls or "
                "cluster.sampler_nodes"
            )


def algorithm_named(name: str) -> type[Algorithm]:
    found = plugins.find("algorithm", name)
    if not (isinstance(found, type) and issubclass(found, Algorithm) and hasattr(found, "takes")):
        raise InputError(
            f"{name} is no algorithm; name a subclass of patchgym.Grpo, or one of "
            "patchgym.Algorithm that says what it `takes`"
        )
    return found


def load_recipe(path: str | Path, overrides: Overrides = None) -> Recipe:
    """Read a TOML recipe. Its relative paths start at its own folder, or else at the current."""
    return Recipe.ready(apply_overrides(read_tables(Path(path)), overrides), str(path))
