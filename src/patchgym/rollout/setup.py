"""The settings that define an episode, and the parts that they name."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from patchgym import plugins
from patchgym.agents.model import Budgets
from patchgym.chat.template import Chat, ChatSettings
from patchgym.errors import cleaning_up
from patchgym.models.settings import ModelSettings
from patchgym.plugins import Choice
from patchgym.protocols import Sampler
from patchgym.rewards.scoring import RewardChoice, Scorer
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.runner import Player, RolloutSettings, Runner
from patchgym.sampling.settings import SamplingSettings
from patchgym.sandbox.pool import Sandboxes, SandboxSettings
from patchgym.settings import Settings
from patchgym.tasks.workbench import GraderChoice, Workbench

log = logging.getLogger(__name__)


class AgentChoice(Choice):
    name: str = "tool"
    """`tool`, `repair`, `search`, `editor`, `command`, `codex`, `mini-swe-agent`, or a plugin."""


class SamplerChoice(Choice):
    name: str = "embedded"
    """`embedded`, `vllm`, or a plugin. In a recipe, `auto` is vLLM on a GPU that has it."""


class EpisodeSettings(Settings):
    agent: AgentChoice = AgentChoice()
    """The agent program."""
    grader: GraderChoice | None = None
    """The grader. By default, the built-in one for each task's kind."""
    rewards: tuple[RewardChoice, ...] = ()
    """Reward functions. Their weighted sum is added to the grader's reward, if there is one."""
    sandbox: SandboxSettings = SandboxSettings()
    budgets: Budgets = Budgets()
    sampling: SamplingSettings = SamplingSettings()
    chat: ChatSettings = ChatSettings()
    rollout: RolloutSettings = RolloutSettings()

    @property
    def sources(self) -> dict[str, Self]:
        """By name, the settings of each source of a mix."""
        return {}

    @property
    def needs_rewards(self) -> bool:
        return True


@asynccontextmanager
async def open_runner(settings: EpisodeSettings) -> AsyncIterator[Runner]:
    def player(own: EpisodeSettings) -> Player:
        scorer = Scorer(own.rewards, optional=not settings.needs_rewards)
        return Player(plugins.build("agent", own.agent), scorer)

    sources = {name: player(own) for name, own in settings.sources.items()}
    agent, scorer = next(iter(sources.values()), None) or player(settings)
    grader = plugins.build("grader", settings.grader) if settings.grader else None
    async with Sandboxes(settings.sandbox) as sandboxes:
        wanted, room = settings.rollout.concurrency, sandboxes.capacity
        if wanted > room and "concurrency" in settings.rollout.model_dump(exclude_defaults=True):
            limit = "sandbox.capacity" if room == settings.sandbox.capacity else "sandbox.hosts"
            log.warning(
                "rollout.concurrency is %d, but %s allows only %d sandboxes; raise that capacity",
                *(wanted, limit, room),
            )
        bench = Workbench(sandboxes, grader)
        yield Runner(bench, agent, settings.rollout, settings.budgets, scorer, sources)


def needs_model(agent: Choice) -> bool:
    return getattr(plugins.find("agent", agent.name), "needs_model", True)


def load_chat(model: ModelSettings, settings: ChatSettings, *, for_text: bool = False) -> Chat:
    """`for_text` says that the data may be whole texts, which need no template."""
    from patchgym.models.loading import load_stop_ids, load_tokenizer  # imports torch

    chat = Chat(load_tokenizer(model), settings, load_stop_ids(model))
    if not for_text:
        chat.require_template()
    return chat


@asynccontextmanager
async def open_actor(
    model: ModelSettings,
    sampler: Choice | Sampler,
    settings: EpisodeSettings,
    deterministic: bool = False,
) -> AsyncIterator[SamplerActor]:
    """A started sampler for `model`, whose hardware settings have been resolved."""
    chat = load_chat(model, settings.chat)
    engine = plugins.build("sampler", sampler, model) if isinstance(sampler, Choice) else sampler
    async with cleaning_up(engine.close):
        await engine.start()
        yield SamplerActor(engine, chat, settings.sampling, deterministic)
