"""A Bradley-Terry reward model: its training on pairs, and its use as a reward function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from patchgym import settings as base
from patchgym.algorithms.base import Algorithm, Policy
from patchgym.algorithms.dpo import Pair, bradley_terry
from patchgym.chat.messages import assistant
from patchgym.chat.rows import RowWriter
from patchgym.chat.template import ChatSettings
from patchgym.errors import InputError
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.models.locating import as_saved, locate_model
from patchgym.models.settings import ModelSettings
from patchgym.records import Message
from patchgym.rollout.setup import load_chat

if TYPE_CHECKING:
    from torch import Tensor


class RewardModelling(Algorithm):
    takes = "pairs"
    head = "scalar"
    allows_dropout = True

    def terms(self, examples: Sequence[Pair], policy: Policy) -> list[Term]:
        """Each answer is scored once, after its last token."""
        pairs = [[Row.whole(side[-1].tokens) for side in pair] for pair in examples]
        return [RewardTerm(rows, 1 / len(pairs)) for rows in pairs]


@dataclass(frozen=True)
class RewardTerm:
    rows: list[Row]
    weight: float

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, Tensor]]:
        return bradley_terry(outputs[0].values[0] - outputs[1].values[0], self.weight)


class ModelReward:
    class Settings(base.Settings):
        path: str
        """The run folder, or the exported model, of a `reward` run."""
        device: str = "auto"
        """Where it runs."""

    def __init__(self, settings: Settings) -> None:
        from patchgym.learner.learner import Learner
        from patchgym.models.building import VALUE_HEAD

        table = {"name": settings.path, "device": settings.device}
        model = ModelSettings.check(table, "reward 'model'")
        source = locate_model(model)
        if not ((source.adapter or Path(source.base)) / VALUE_HEAD).is_file():
            raise InputError(
                f"{settings.path} is no reward model: it has no {VALUE_HEAD}. "
                'Name the output of a run with algorithm = "reward"'
            )
        self._chat = load_chat(model, ChatSettings())
        self._model = Learner(as_saved(model), LearnerSettings(), seed=0, head="scalar")

    def __call__(
        self, completions: Sequence[str], messages: Sequence[list[Message]]
    ) -> list[float]:
        """Its tokenizer may not be the policy's, so it reads the text."""
        pairs = zip(messages, completions, strict=True)
        writer = RowWriter(self._chat, {})
        calls = [writer.calls(asked, [assistant(str(text))])[-1] for asked, text in pairs]
        rows = [Row.whole(call.prompt_ids + call.sampled_ids) for call in calls]
        return [outputs.values.item() for outputs in self._model.score(rows)]
