"""Episodes through the real runner, leases, tool agent, chat rendering and run folder.

The tokenizer is SmolLM2's. The sampler, the sandbox and the grader are stand-ins.
"""

import asyncio
import importlib.util
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.growth import stand_ins
from benchmarks.growth.meter import Figures, metered
from patchgym.chat.template import Chat, ChatSettings
from patchgym.models.loading import load_tokenizer
from patchgym.models.settings import ModelSettings
from patchgym.records import Task
from patchgym.rewards.advantages import group_advantages
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import Group, group_jobs
from patchgym.rollout.setup import EpisodeSettings, open_runner
from patchgym.runs.writer import RunWriter

SMOL = ModelSettings(name="HuggingFaceTB/SmolLM2-135M-Instruct")
_GROUP = 4
_STATEMENT_CHARS = 2000


def chat_with(template: str | None = None, thinking: bool | None = None) -> Chat:
    """SmolLM2's own template, or one of Qwen's as the trl package ships them."""
    tokenizer = load_tokenizer(SMOL)
    if template is None:
        return Chat(tokenizer)
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "the Qwen templates come from trl; run `make setup`"
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in tags for end in ("", "/")])
    path = Path(trl.origin).parent / "chat_templates" / f"{template}.jinja"
    return Chat(tokenizer, ChatSettings(template=path, thinking=thinking))


def play(
    chat: Chat, episodes: int, calls: int, deterministic: bool = False
) -> tuple[Figures, list[Group]]:
    """All the episodes at once."""
    # Not `asyncio.run`, which under Python 3.11 takes the repr of the result as it ends.
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(_play(chat, _GROUP, 2, deterministic))  # lazy set-up
        return loop.run_until_complete(_play(chat, episodes, calls, deterministic))


async def _play(
    chat: Chat, episodes: int, calls: int, deterministic: bool
) -> tuple[Figures, list[Group]]:
    tables = {
        "sandbox": {"name": f"{stand_ins.__name__}:Provider", "capacity": episodes},
        "grader": {"name": f"{stand_ins.__name__}:Grader"},
        "rollout": {"concurrency": episodes},
        "budgets": {"calls": calls},
    }
    settings = EpisodeSettings.check(tables, "the benchmark")
    sampler = stand_ins.Sampler(chat, calls)
    actor = SamplerActor(sampler, chat, settings.sampling, deterministic)  # type: ignore[arg-type]
    tasks = [
        Task(id=f"task{number}", statement=stand_ins.excerpt(_STATEMENT_CHARS))
        for number in range(episodes // _GROUP)
    ]
    batch = [group_jobs(task, task.id, _GROUP) for task in tasks]
    figures: Figures = {"episodes": episodes, "calls": episodes * calls}
    async with open_runner(settings) as runner:
        with tempfile.TemporaryDirectory() as scratch, RunWriter.create(scratch, {}) as folder:
            with metered(figures, "rollout"):
                outcomes = await runner.run([job for jobs in batch for job in jobs], actor)
                groups = [
                    Group.of(jobs, outcomes[n * _GROUP : (n + 1) * _GROUP], 0, group_advantages)
                    for n, jobs in enumerate(batch)
                ]
                for outcome in outcomes:
                    folder.episode(outcome, phase="train", step=1)
                folder.commit()
            figures["stored_mb"] = round(folder.log_path("episodes").stat().st_size / 1e6, 2)

    counts = [call.token_counts for outcome in outcomes for call in outcome.episode.calls]
    refusals = [refusal for group in groups for refusal in group.refusals if refusal]
    assert len(counts) == episodes * calls and not refusals, refusals[:1]
    assert sampler.most_at_once == episodes, f"only {sampler.most_at_once} ran at once"
    return figures | {
        "ms_per_call": round(1000 * figures["rollout_cpu_s"] / len(counts), 3),
        "sampled_per_call": sum(sampled for _, sampled in counts) // len(counts),
        "longest_prompt": max(prompt for prompt, _ in counts),
    }, groups
