"""One episode, shown as the learner would get it."""

from typing import Any

from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.errors import FaultError, InputError
from patchgym.files import scratch_folder
from patchgym.models.hardware import apply_hardware
from patchgym.records import Message, Outcome, shared_prefix
from patchgym.rollout.groups import group_jobs, refusal
from patchgym.rollout.setup import load_chat, open_actor, open_runner
from patchgym.stopping import run_to_end
from patchgym.tasks.selection import Selection, only_for_sft
from patchgym.training.inputs import open_tasks


def preview(recipe: Recipe, task_id: str | None) -> tuple[dict[str, Any], str]:
    """The episode as data, and as text. By default it is of the first task to train on."""
    if not recipe.has_episodes:
        raise InputError(f"{recipe.algorithm} runs no episodes on data; use a grpo or ppo recipe")
    model = apply_hardware(recipe.model, recipe.deterministic)
    chat = load_chat(model, recipe.chat)
    with scratch_folder() as scratch:
        tasks = open_tasks(recipe, chat, scratch)
        named = [tasks.get(task_id)] if task_id else recipe.tasks.of(tasks, "train")[:1]
        if not (chosen := Selection.of(named, "all", hint=recipe.tasks.hint)):
            raise only_for_sft("an episode cannot be played on an unvalidated example")
        [task] = chosen
    [job] = group_jobs(task, "rollout", 1, recipe.seed)

    async def play() -> Outcome:
        async with (
            open_runner(recipe) as runner,
            open_actor(model, recipe.sampler, recipe) as actor,
        ):
            return (await runner.run([job], actor))[0]

    outcome = run_to_end(play())
    if outcome.fault:
        raise FaultError(outcome.fault.stage, outcome.fault.cause)
    assert outcome.grade and outcome.submission
    refused = refusal(job, outcome, version=0)
    hint = task.hint if task.kind == "repair" else None
    lines = [f"=== task {task.id}", *_calls(outcome, chat)]
    if outcome.submission.patch:
        lines += ["=== frozen patch", outcome.submission.patch.decode(errors="replace")]
    lines.append(
        f"=== reward {outcome.grade.reward:g} ({outcome.grade.reason}), "
        f"ended: {outcome.episode.ended}" + (f", hint: {hint}" if hint else "")
    )
    lines += filter(None, [outcome.grade.detail, refused and f"not trained on: {refused}"])
    data = outcome.model_dump(mode="json")
    verdict = {"reward": outcome.grade.reward, "reason": outcome.grade.reason}
    return {**verdict, "hint": hint, "refused": refused, **data}, "\n".join(lines)


def _as_text(messages: tuple[Message, ...]) -> str:
    return "\n".join(
        f"[{message['role']}] {message.get('content') or ''}{message.get('tool_calls') or ''}"
        for message in messages
    )


def _calls(outcome: Outcome, chat: Chat) -> list[str]:
    lines = []
    before: tuple[int, ...] = ()
    for number, call in enumerate(outcome.episode.calls, 1):
        shared = shared_prefix(before, call.prompt_ids)
        prompt, sampled = chat.decode(call.prompt_ids[shared:]), chat.decode(call.sampled_ids)
        if outcome.episode.ids_withheld:  # they spell a secret, which the messages no longer hold
            prompt, sampled = _as_text(call.turn[:-1]), _as_text(call.turn[-1:])
        lines += [
            f"=== call {number}, prompt: {len(call.prompt_ids)} tokens, not trained on"
            + (f" (the first {shared} are those above)" if shared else ""),
            prompt,
            f"=== call {number}, sampled: {len(call.sampled_ids)} tokens, trained on "
            f"(log-prob {sum(call.logprobs):.2f}, ended by {call.finish})",
            sampled,
        ]
        before = call.prompt_ids + call.sampled_ids
    return lines
