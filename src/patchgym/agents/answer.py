"""The agent of plain prompts."""

from patchgym.chat.messages import user
from patchgym.protocols import Model, Sandbox
from patchgym.records import Task


async def answer(task: Task, sandbox: Sandbox, model: Model) -> str:
    """One call. It never touches the sandbox."""
    return (await model.chat(task.messages or [user(task.brief)])).text
