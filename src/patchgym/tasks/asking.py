"""A model, as the makers of tasks see it. The command opens it, so nothing here needs torch."""

from typing import Protocol


class Ask(Protocol):
    async def __call__(self, prompt: str, /, *, seed: int) -> str:
        """The reply, without its thinking. Empty if the prompt or the reply is too long."""
