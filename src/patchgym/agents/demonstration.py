"""SFT data: the real agent runs, and the model's part is played from the gold patch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from patchgym.agents.model import Budgets, ChatModel
from patchgym.chat.template import Chat, Prompt
from patchgym.errors import BudgetSpent, InputError
from patchgym.protocols import AgentProgram, Sandbox
from patchgym.records import Call, Message, Task
from patchgym.sampling.settings import SamplingSettings


@runtime_checkable
class Demonstrates(Protocol):
    async def demonstrate(self, task: Task, sandbox: Sandbox) -> list[Message]:
        """The replies that make this agent apply the trusted fix, or none if no replies can.

        One with a `weight` of 0, such as a wrong first try, is not trained on.
        """


@dataclass
class _PlayedModel(ChatModel):
    replies: Sequence[Message]

    async def _draw(self, prompt: Prompt, seed: int, limit: int) -> Call:
        if len(self.calls) == len(self.replies):
            raise BudgetSpent("calls")
        ids = self.template.completion(prompt, self.replies[len(self.calls)])
        if len(ids) > limit:
            raise BudgetSpent("tokens")
        return Call(prompt_ids=prompt.ids, sampled_ids=ids)


async def demonstration(
    agent: AgentProgram, task: Task, sandbox: Sandbox, chat: Chat, budgets: Budgets
) -> list[Call]:
    """The Calls of a perfect episode. Empty if the fix suits neither the agent nor its budgets."""
    if not isinstance(agent, Demonstrates):
        raise InputError(
            "SFT on gold patches, as in a warm start, needs an agent with a `demonstrate` method, "
            "such as `repair`, `tool` or `editor`; choose one, or turn the warm start off"
        )
    replies = await agent.demonstrate(task, sandbox)
    if not replies:
        return []
    model = _PlayedModel(SamplingSettings(max_tokens=budgets.tokens), budgets, 0, chat, replies)
    try:
        await agent(task, sandbox, model)
    except BudgetSpent:
        return []
    played = zip(model.calls, replies, strict=False)
    return [call for call, reply in played if reply.get("weight") != 0]
