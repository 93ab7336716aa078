"""The recipe: everything that defines a run, checked before anything loads."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from patchgym import plugins
from patchgym.advantages import Scale
from patchgym.errors import InputError
from patchgym.learner.method_settings import DpoSettings, PpoSettings
from patchgym.learner.settings import GrpoSettings, LearnerSettings, OptimizerSettings
from patchgym.models.settings import ModelSettings
from patchgym.overrides import Overrides, apply_overrides
from patchgym.plugins import Choice
from patchgym.records import Hint, Split
from patchgym.rollout.setup import EpisodeSettings, SamplerChoice
from patchgym.runs.folder import RunFolder
from patchgym.runs.sinks import LoggingSettings
from patchgym.settings import Settings
from patchgym.trainers.data import DataSettings
from patchgym.trainers.recipe_file import read_tables

Algorithm = Literal["grpo", "sft", "dpo", "reward", "ppo"]


class TaskSettings(Settings):
    path: str | None = None
    """A tasks file, from `tasks make` or `tasks import`."""
    hint: Hint | None = None
    """How much of the bug's location the agent is told. By default, each task's own level."""
    require_controls: bool = False
    """Run every task's controls before the first step, and refuse to train if any fails."""
    allow_changed_environments: bool = False
    """Resume even if an environment or image is not the one that the run started with."""


class TrainSettings(Settings):
    steps: int | None = Field(None, ge=0)
    """How many steps to take. By default, as many as `epochs` needs."""
    epochs: float = Field(1, gt=0)
    """Passes over the training split, where `steps` is not set."""
    batch_size: int = Field(8, ge=1)
    """Tasks, or rows of data, in a step."""
    group_size: int = Field(8, ge=1)
    """Episodes for each task."""
    advantage_scale: Scale = "std"
    """Whether GRPO divides a group's centred rewards by their standard deviation."""
    refills: int = Field(0, ge=0)
    """How many times a step draws new tasks in place of groups whose rewards were all equal."""
    updates: int = Field(1, ge=1)
    """Optimiser steps on each batch of episodes. Clipping acts from the second on."""
    max_staleness: int = Field(0, ge=0)
    """How many updates old a trained call may be. Above 0, episodes go on during updates."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """The mean log-prob gap that stops the run. By default 0.01 in float32, and otherwise 0.25."""
    checkpoint_every: int = Field(10, ge=1)
    """Steps between checkpoints. One is also written when the run stops or ends."""
    keep_checkpoints: int = Field(2, ge=1)
    """Older checkpoints are deleted."""


class WarmStartSettings(Settings):
    steps: int = Field(0, ge=0)
    """Steps of SFT on the trusted fixes, before RL."""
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
    temperature: float | None = Field(None, ge=0)
    """By default that of training. 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling, which is harmless here."""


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
    algorithm: Annotated[Algorithm, BeforeValidator(lambda name: str(name).lower())] = "grpo"
    """The training method."""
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

    @property
    def is_rl(self) -> bool:
        return self.algorithm in ("grpo", "ppo")

    @property
    def needs_reference(self) -> bool:
        weights = {"grpo": self.grpo.kl, "ppo": self.ppo.kl, "dpo": self.dpo.beta}
        return weights.get(self.algorithm, 0) > 0

    @property
    def gap_limit(self) -> float:
        return self.train.max_logprob_gap or (0.01 if self.model.dtype == "float32" else 0.25)

    @property
    def head(self) -> Literal["tokens", "scalar", "both"]:
        """What the model puts out: log-probs, a score, or log-probs and values."""
        if self.algorithm == "reward":
            return "scalar"
        return "both" if self.algorithm == "ppo" else "tokens"

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    @classmethod
    def stored_in(cls, folder: RunFolder, *, first: bool = False) -> Self:
        """The run's latest recipe, or the one that it began with."""
        if folder.kind != "train":
            raise InputError(f"{folder.path} holds an evaluation; name a training run")
        return cls.check(folder.recipe if first else folder.latest_recipe(), str(folder.path))

    @model_validator(mode="after")
    def _refuse_what_cannot_be_honoured(self) -> Self:
        if self.tasks.path and self.data.source:
            raise ValueError("tasks.path and data are both set; remove one")
        if not (self.data.source or (self.tasks.path and self.is_rl)):
            wanted = "tasks.path to a tasks file, or data.path" if self.is_rl else "data.path"
            raise ValueError(f"{self.algorithm} has nothing to train on; set {wanted} to a dataset")
        if self.is_rl and self.data.source and not self.rewards:
            raise ValueError('prompts need a reward; add [[rewards]] with, say, name = "accuracy"')
        if self.rewards and not self.is_rl:
            raise ValueError(f"rewards: {self.algorithm} uses none; remove them")
        if self.warm_start.steps and not self.tasks.path:
            raise ValueError("warm_start learns from tasks' fixes; for data, run sft first")
        if self.deterministic and self.cluster.ray:
            raise ValueError("deterministic: Ray does not keep the order of calls; remove one")
        if self.algorithm == "grpo" and self.train.group_size < 2:
            raise ValueError("train.group_size: GRPO compares episodes, so set it to 2 or more")
        if self.is_rl and self.sampling.top_p < 1:
            raise ValueError(
                "sampling.top_p: the trainer cannot see which tokens the sampler cut off, so the "
                "RL ratio would be biased. Remove it; eval.top_p is harmless"
            )
        if self.is_rl and self.sampling.temperature == 0:
            raise ValueError(
                "sampling.temperature: RL learns from variety, so set it above 0; "
                "eval.temperature may be 0"
            )
        if self.model.lora.dropout and self.algorithm not in ("sft", "reward"):
            raise ValueError(
                f"model.lora.dropout: {self.algorithm} compares log-probs of two passes, and "
                "dropout would bias their ratio. Remove it"
            )
        return self

    @model_validator(mode="after")
    def _refuse_what_cannot_overlap(self) -> Self:
        if not self.train.max_staleness:
            return self
        if self.algorithm != "grpo":
            lacks = "correction for older calls" if self.is_rl else "episodes to overlap"
            raise ValueError(f"train.max_staleness: {self.algorithm} has no {lacks}; remove it")
        if self.deterministic:
            raise ValueError(
                "deterministic: with train.max_staleness, timing decides which version samples "
                "a call; remove one"
            )
        if not self.grpo.importance_cap:
            raise ValueError(
                "grpo.importance_cap: 0 turns off the correction for older calls, which "
                "train.max_staleness needs; remove one"
            )
        return self

    def check_plugins(self) -> None:
        """Find every part that the recipe names and check its options, without starting it."""
        named: list[tuple[plugins.Kind, Choice | None]] = [
            ("agent", self.agent),
            ("grader", self.grader),
            ("sandbox", self.sandbox),
            ("sampler", self.sampler),
            *(("reward", reward) for reward in self.rewards if reward.function is None),
        ]
        for kind, choice in named:
            if choice:
                plugins.settings_of(kind, choice)
        if self.model.family:
            plugins.find("family", self.model.family)
        sampler = plugins.settings_of("sampler", self.sampler)
        if self.train.max_staleness and getattr(sampler, "sleeps", False):
            raise InputError(
                "train.max_staleness: a colocated sampler sleeps during each update, so no episode "
                "could go on. Give it devices of its own with sampler.devices or sampler.urls; "
                "on cluster.sampler_nodes, set sampler.colocated = false"
            )


def load_recipe(path: str | Path, overrides: Overrides = None) -> Recipe:
    """Read a TOML recipe. Its relative paths start at its own folder, or else at the current."""
    recipe = Recipe.check(apply_overrides(read_tables(Path(path)), overrides), str(path))
    try:
        recipe.check_plugins()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return recipe
