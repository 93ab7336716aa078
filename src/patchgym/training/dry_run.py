"""What `train --dry-run` says: the recipe as it was understood, and the memory that it needs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchgym import plugins
from patchgym.config.recipe import Recipe
from patchgym.distributed.cluster import ranks_of
from patchgym.errors import InputError
from patchgym.evaluation.subjects import endpoint_of
from patchgym.learner.memory import estimate_memory
from patchgym.models.locating import locate_model
from patchgym.models.settings import ModelSettings
from patchgym.sampling.settings import CPU_CACHE_TOKENS, EmbeddedSettings
from patchgym.sampling.vllm.settings import VllmSettings
from patchgym.training.display import summary

_DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")


def plan(recipe: Recipe, out: Path | None) -> tuple[dict[str, Any], str]:
    """As data, and as text. It needs no GPU, and downloads nothing."""
    for own in recipe.parts:
        _check_paths(own)
    mesh, ranks = recipe.learner.mesh, ranks_of(recipe)
    if ranks == 1 and not recipe.cluster.ray:  # torchrun will start as many as the mesh needs
        ranks = mesh.replicate * (mesh.shard or 1)
    replicate, shard = mesh.shape(ranks)
    context = recipe.budgets.context if recipe.has_tasks_file else recipe.longest_row
    estimate = estimate_memory(
        recipe.model,
        recipe.learner,
        context,
        ranks,
        reference=recipe.build_algorithm().needs_reference,
    )
    lines = [summary(recipe, out or "not chosen", recipe.train.steps)]
    if ranks > 1:
        launcher = "Ray" if recipe.cluster.ray else "torchrun"
        lines.append(f"ranks      {replicate} x {shard} (replicate x shard), started by {launcher}")
    if estimate:
        lines.append(f"memory     {estimate}, for calls of {context} tokens")
    else:
        lines.append("memory     not estimated: the model's config is not on this machine")
    notes = list(_notes(recipe))
    lines += [f"note       {note}" for note in notes]
    result = {
        "steps": recipe.train.steps,
        "policy_digest": None,
        "memory_bytes": estimate.total if estimate else None,
        "notes": notes,
        "recipe": recipe.model_dump(mode="json"),
    }
    return result, "\n".join([*lines, "The recipe is valid."])


def _check_paths(recipe: Recipe) -> None:
    """Refuse a path that the run would refuse. For its tasks and data, see `_notes`."""
    locate_model(recipe.model)
    if (teacher := recipe.build_algorithm().teacher) and not endpoint_of(teacher):
        locate_model(ModelSettings(name=teacher))
    if (template := recipe.chat.template) and not os.path.isfile(template):
        raise InputError(f"chat.template: there is no file at {template}; name a Jinja file")
    if not recipe.has_episodes:
        return
    if recipe.agent.name.lower() in plugins.BUILT_IN["agent"]:
        plugins.build("agent", recipe.agent)  # it looks for its program and its mounts
    for reward in recipe.rewards:
        if reward.function is None and reward.name.lower() == "model":
            path = getattr(plugins.settings_of("reward", reward), "path", None)
            locate_model(ModelSettings.check({"name": path}, "reward 'model'"))
    sampler = plugins.settings_of("sampler", recipe.sampler)
    if isinstance(sampler, VllmSettings) and not recipe.cluster.sampler_nodes:
        if (folder := sampler.folder) and not os.path.isdir(folder):
            raise InputError(f"sampler.folder: {folder} is not a folder; make it, or name another")
        sampler.interpreter()


def _notes(recipe: Recipe) -> Iterator[str]:
    """What may stop the run. None is refused: the file may come, and the calls may be short."""
    for path in _data_paths(recipe):
        if not os.path.exists(path):
            yield f"{path} does not exist yet"
    longest = recipe.budgets.context
    if not recipe.has_tasks_file:  # data.max_length bounds only the prompt
        longest = min(longest, recipe.longest_row + recipe.sampling.max_tokens)
    sampler = plugins.settings_of("sampler", recipe.sampler) if recipe.has_episodes else None
    rooms = {key: getattr(sampler, key, None) for key in ("context", "cache_tokens")}
    if isinstance(sampler, EmbeddedSettings) and not recipe.model.device.startswith("cuda"):
        rooms["cache_tokens"] = sampler.cache_tokens or CPU_CACHE_TOKENS
    for key, room in rooms.items():
        if room and room < longest:
            yield (
                f"a call over sampler.{key}, {room}, will stop the run, and calls may have "
                f"{longest} tokens. Raise it, or lower budgets.context"
            )


def _data_paths(recipe: Recipe) -> Iterator[str]:
    """Those that cannot be the name of a dataset on the hub."""
    if evaluation := recipe.task_sampler.options.get("evaluation_path"):
        yield str(evaluation)
    for own in recipe.parts:
        if own.tasks.path:
            yield own.tasks.path
        for name in filter(None, (own.data.path, own.data.eval_path)):
            if name.startswith(("/", "./", "../")) or name.lower().endswith(_DATA_SUFFIXES):
                yield name
