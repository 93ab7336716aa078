"""The model card of an export. It may be published, so it names no folder and quotes no task."""

import json
import re
from collections import Counter
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from patchgym import __version__
from patchgym.chat.messages import system, user
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.errors import InputError, without_credentials
from patchgym.evaluation.summary import describe_score
from patchgym.records import Outcome
from patchgym.runs.folder import RunFolder
from patchgym.tasks.kept import census
from patchgym.tasks.store import TaskFile
from patchgym.training.checkpoints import State

# These say where the run took place, and may hold addresses or keys.
_PRIVATE: dict[str, Any] = dict.fromkeys(("sandbox", "sampler", "cluster", "logging"), True)
_PRIVATE |= {"agent": {"env"}, "mix": {"__all__": {"agent": {"env"}}}, "distill": {"teacher"}}
_MOST_REPOS = 20


def model_card(
    name: str,
    base: str,
    folder: RunFolder,
    recipe: Recipe,
    state: State,
    chat: Chat | None,
    *,
    adapter: bool,
) -> ModelCard:
    scores = folder.algorithm()["head"] == "scalar"
    metadata = ModelCardData(
        base_model=None if PurePath(base).is_absolute() else base,
        library_name="peft" if adapter else "transformers",
        pipeline_tag=None if scores else "text-generation",
        tags=["patchgym"],
    )
    warm = f", after {state.warm_steps} steps of SFT on gold patches" if state.warm_steps else ""
    table = recipe.model_dump(mode="json", exclude_defaults=True, exclude=_PRIVATE)
    parts = [
        f"# {_code(name)}",
        f"{'A LoRA adapter for' if adapter else 'A fine-tuned'} {_code(base)}, trained with "
        f"patchgym to step {state.step} of {_code(recipe.algorithm)}{warm}. "
        "The licences of the base model and of the data apply.",
        "## Data",
        _data(folder, recipe),
        "## Scores",
        _scores(state, folder.algorithm().get("hint")),
        "## Agent and prompt format",
        _agent(recipe.for_repairs),
        *(_prompt_format(chat, folder) if chat else ()),
        "## Recipe",
        f"Keys that are left out have their defaults in patchgym {__version__}.",
        _block(json.dumps(_without_folders(table), indent=2), "json"),
    ]
    return ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n")


def _data(folder: RunFolder, recipe: Recipe) -> str:
    tasks = TaskFile(folder.tasks_path)
    names = [tasks.manifest["dataset"]] if tasks.manifest.get("dataset") else recipe.data_names
    sources = ", ".join(_code(str(name)) for name in names)
    whole = census(folder, tasks)
    splits, repos, digest = whole["splits"], Counter(whole["repos"]), whole["digest"]
    sizes = ", ".join(f"{count} in {split}" for split, count in splits.items())
    text = f"The tasks are from {sources}: {sizes}. Their digest is `{digest}`."
    if listed := [f"{_code(repo)} ({count})" for repo, count in repos.most_common(_MOST_REPOS)]:
        more = ", and others" if len(repos) > _MOST_REPOS else ""
        text += f" The repositories are {', '.join(listed)}{more}."
    return text


def _scores(state: State, hint: str | None) -> str:
    if not state.scores:
        return "The run scored no held-out task."
    rows = (
        f"| {'before training' if stage == 'start' else 'after ' + stage.replace('_', ' ')} "
        f"| {describe_score(score)} |"
        for stage, score in state.scores.items()
    )
    told = f", with the hint level {_code(hint)}" if hint else ""
    return "\n".join(
        [f"On the run's held-out tasks{told}:\n", "| when | score |\n|---|---|", *rows]
    )


def _agent(recipe: Recipe) -> str:
    if not recipe.tasks.path:
        return "It was trained on plain conversations, with no agent."
    return (
        f"It expects the prompts of patchgym's agent {_code(recipe.agent.name)}, whose settings "
        "are in `patchgym.json`. Other prompts were not trained on."
    )


def _prompt_format(chat: Chat, folder: RunFolder) -> list[str]:
    """With the system turn of the run's first call, which holds the agent's rules and tools."""
    try:
        text = chat.text([system("{system}"), user("{task}")])
    except InputError:  # the template takes no system turn
        text = chat.text([user("{task}")])
    opening, found, rest = text.partition("{system}")
    if found and (row := next(folder.history("episodes"), None)):
        for call in Outcome.model_validate(row["outcome"]).episode.calls[:1]:
            first, ended, _ = chat.decode(call.prompt_ids).partition(chat.end_of_turn)
            if first.startswith(opening) and rest.startswith(ended):
                text = first + rest
    return [f"A reply ends with {_code(chat.end_of_turn)}. The first prompt is:", _block(text)]


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, str):
        return PurePath(value).name if value.startswith(("/", "~")) else without_credentials(value)
    return value


def _code(name: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", _without_folders(name)) + "`"


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
