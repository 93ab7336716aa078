"""What the training loop asks of an algorithm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from patchgym import settings as base
from patchgym.data.columns import Takes
from patchgym.evaluation.gate import Condition
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.rewards.advantages import Scale, group_advantages
from patchgym.rollout.groups import Group

Score = Callable[[Sequence[Row]], Sequence[Outputs]]


class TrainSettings(base.Settings):
    steps: int | None = Field(None, ge=0)
    """How many steps to take. By default, as many as `epochs` needs."""
    epochs: float = Field(1, gt=0)
    """Passes over the training split, where `steps` is not set."""
    batch_size: int = Field(8, ge=1)
    """Tasks, or rows of data, in a step."""
    group_size: int = Field(8, ge=1)
    """Episodes for each task."""
    advantage_scale: Scale = "std"
    """What divides a group's centred rewards: `std`, `none`, their `mean` size as in MaxRL, or
    `leave_one_out`, which compares each with the others as in RLOO."""
    cut_off_penalty: float = Field(0.0, ge=0)
    """Taken from the reward of an episode in which a reply ran into its token limit."""
    refills: int = Field(0, ge=0)
    """Dynamic sampling, as in DAPO: how often a step draws new tasks in place of flat groups."""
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


@dataclass(frozen=True)
class Policy:
    """The model before this step's update. Scores come without gradients, on the CPU."""

    score: Score
    reference: Score
    """Under the model that training began with. Only for those that say `needs_reference`."""
    version: int = 0
    teacher: Score | None = None
    """Under the model that the algorithm names as its `teacher`."""


class Algorithm:
    """Turns a batch into loss terms. The loop does the rest."""

    Settings: ClassVar[type[base.Settings]] = base.Settings
    table: ClassVar[str] = ""
    """The recipe's table that holds its `Settings`."""
    takes: ClassVar[Takes]
    """An example is a Group of rollouts, a completion's rows, or a pair of such lists."""
    head: ClassVar[Literal["tokens", "scalar", "both"]] = "tokens"
    """What the model puts out: log-probs, a score, or log-probs and values."""
    allows_dropout: ClassVar[bool] = False
    """It would bias any ratio between the log-probs of two passes."""
    needs_rewards: ClassVar[bool] = True
    """Whether rollouts on plain prompts teach nothing without a reward function."""
    scores: ClassVar[tuple[str, ...] | None] = None
    """The metrics that mean something outside a run, if not all do."""
    gate: ClassVar[tuple[Condition, ...]] = ()
    """What `gate` wants to see, beside changed weights."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Where they differ from those of the `Settings` that it inherits."""
    train_defaults: ClassVar[Mapping[str, Any]] = {}
    """The same for the recipe's `[train]`."""

    def __init__(self, settings: Any = None, train: TrainSettings | None = None) -> None:
        self.settings: Any = (settings or self.Settings()).with_defaults(self.defaults)
        self.train = (train or TrainSettings()).with_defaults(self.train_defaults)

    def terms(self, examples: Sequence[Any], policy: Policy) -> list[Term]:
        raise TypeError(f"the algorithm {type(self).__name__} needs a method `terms`")

    def check(self) -> None:
        """Raise ValueError for settings that it cannot honour."""
        if self.train.max_staleness:
            rl = self.takes == "rollouts"
            lacks = "correction for older calls" if rl else "episodes to overlap"
            raise ValueError(f"train.max_staleness: this algorithm has no {lacks}; remove it")

    @property
    def needs_reference(self) -> bool:
        return False

    # The rest is for those that take rollouts.

    @property
    def teacher(self) -> str | None:
        """A model or a vLLM server, which the loop opens for `Policy.teacher`."""
        return None

    def advantages(self, rewards: Sequence[float | None]) -> list[float | None]:
        """One for each episode of a group. A fault has the reward None, and gets None."""
        return group_advantages(rewards, self.train.advantage_scale)

    def learns_from(self, group: Group) -> bool:
        """The others cost no training, and are what dynamic sampling replaces."""
        return any(group.advantages)

    @property
    def advantage_scale(self) -> Scale | None:
        """Where its advantages are `group_advantages`, so that `verify` can compute them again."""
        return None
