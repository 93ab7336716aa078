"""Finds a part by its short name, by `module:attr`, by `file.py:attr` or by entry point.

A plugin is a plain object or function, used as it is, or a class. A class that has a `Settings`
attribute gets the rest of its recipe table, checked, as its first argument.
"""

import importlib
import importlib.util
import os
import sys
from functools import reduce
from importlib.machinery import ModuleSpec
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import ConfigDict

from patchgym.errors import InputError, PatchgymError, describe
from patchgym.settings import Settings, suggest

Kind = Literal[
    "sandbox", "agent", "grader", "sampler", "family", "reward", "algorithm", "task_sampler",
    "language",
]  # fmt: skip
_FILE_MODULE = "patchgym_plugin_"  # and the file's path in hex

BUILT_IN: dict[Kind, dict[str, str]] = {
    "sandbox": {
        "bubblewrap": "patchgym.sandbox.bubblewrap:Bubblewrap",
        "docker": "patchgym.sandbox.docker:Docker",
        "modal": "patchgym.sandbox.modal:Modal",
        "unsafe-host": "patchgym.sandbox.host:UnsafeHost",
    },
    "agent": {
        "tool": "patchgym.agents.tool:ToolAgent",
        "repair": "patchgym.agents.repair.agent:RepairAgent",
        "search": "patchgym.agents.repair.search:Search",
        "editor": "patchgym.agents.editor:Editor",
        "command": "patchgym.agents.command:CommandAgent",
        "codex": "patchgym.agents.presets:Codex",
        "mini-swe-agent": "patchgym.agents.presets:MiniSweAgent",
    },
    "grader": {
        "tests": "patchgym.grading.repair:RepairGrader",
        "flag": "patchgym.grading.flag:FlagGrader",
    },
    "sampler": {
        "embedded": "patchgym.sampling.embedded:EmbeddedSampler",
        "vllm": "patchgym.sampling.vllm.sampler:VllmSampler",
    },
    "language": {
        "python": "patchgym.languages.python.language:Python",
        "go": "patchgym.languages.go.language:Go",
        "javascript": "patchgym.languages.javascript.language:JavaScript",
        "command": "patchgym.languages.command.language:Command",
    },
    "family": {
        "llama": "patchgym.models.families:LLAMA",
        "qwen3": "patchgym.models.families:QWEN3",
        "qwen3_moe": "patchgym.models.families:QWEN3_MOE",
        "qwen3_5": "patchgym.models.families:QWEN3_5",
        "generic": "patchgym.models.families:GENERIC",
    },
    "reward": {
        "accuracy": "patchgym.rewards.built_in:accuracy",
        "length": "patchgym.rewards.built_in:LengthPenalty",
        "reasoning": "patchgym.rewards.built_in:ReasoningSteps",
        "model": "patchgym.algorithms.reward:ModelReward",
    },
    "algorithm": {
        "grpo": "patchgym.algorithms.grpo:Grpo",
        "dapo": "patchgym.algorithms.dapo:Dapo",
        "dr_grpo": "patchgym.algorithms.dr_grpo:DrGrpo",
        "gspo": "patchgym.algorithms.gspo:Gspo",
        "cispo": "patchgym.algorithms.cispo:Cispo",
        "rloo": "patchgym.algorithms.rloo:Rloo",
        "maxrl": "patchgym.algorithms.maxrl:MaxRl",
        "distill": "patchgym.algorithms.distill:Distill",
        "ppo": "patchgym.algorithms.ppo:Ppo",
        "sft": "patchgym.algorithms.sft:Sft",
        "dpo": "patchgym.algorithms.dpo:Dpo",
        "reward": "patchgym.algorithms.reward:RewardModelling",
    },
    "task_sampler": {
        "shuffled": "patchgym.training.task_samplers.base:TaskSampler",
        "adaptive": "patchgym.training.task_samplers.adaptive:Adaptive",
    },
}


class Choice(Settings):
    """A recipe table that names a plugin. Keys that it does not know belong to that plugin."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A short name, `module:attr` or `file.py:attr`."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def names(kind: Kind) -> dict[str, str]:
    """Short name -> `module:attr`, with what installed packages add under `patchgym.<kind>`."""
    installed = {point.name: point.value for point in entry_points(group=f"patchgym.{kind}")}
    return installed | BUILT_IN[kind]


def find(kind: Kind, name: str) -> Any:
    target = name if ":" in name else BUILT_IN[kind].get(name.lower()) or names(kind).get(name)
    if target is None:
        raise InputError(f"unknown {kind} {name!r}; {suggest(name, names(kind))}")
    module, _, attribute = target.rpartition(":")
    try:
        return reduce(getattr, attribute.split("."), _import(module))
    except PatchgymError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load the {kind} {name!r}: {describe(error)}. "
            "Name it as module:attr, of an importable module, or as path/to/file.py:attr"
        ) from error


def settings_of(kind: Kind, choice: Choice) -> Settings | None:
    """Check a plugin's options without starting it."""
    schema = getattr(find(kind, choice.name), "Settings", None)
    checked: Settings = (schema or Settings).check(choice.options, f"{kind} {choice.name!r}")
    return checked if schema else None


def build(kind: Kind, choice: Choice, *context: Any) -> Any:
    plugin, settings = find(kind, choice.name), settings_of(kind, choice)
    if not isinstance(plugin, type):
        return plugin
    return plugin(*context) if settings is None else plugin(settings, *context)


def _import(module: str) -> ModuleType:
    if module.endswith(".py"):
        module = _FILE_MODULE + os.fsencode(Path(module).resolve()).hex()
    return importlib.import_module(module)


class _FileFinder:
    """A file's module is found by its name alone, so that other ranks can unpickle its classes."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith(_FILE_MODULE):
            return None
        path = os.fsdecode(bytes.fromhex(name.removeprefix(_FILE_MODULE)))
        return importlib.util.spec_from_file_location(name, path)


sys.meta_path.append(_FileFinder())
