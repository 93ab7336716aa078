"""Train open language models to repair code, against real tests.

These names are the public Python interface. Each loads when first used, so that commands
which need no model never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from patchgym.algorithms.base import Algorithm, Policy
    from patchgym.algorithms.grpo import Grpo
    from patchgym.api import evaluate, print_training_summary, setup_training_environment, train
    from patchgym.config.machine import get_device_info
    from patchgym.config.recipe import load_recipe
    from patchgym.config.training_config import TrainingConfig
    from patchgym.errors import BudgetSpent, FaultError, InputError, PatchgymError
    from patchgym.learner.terms import Row
    from patchgym.protocols import AgentProgram, Grader, Model, Sampler, Sandbox, SandboxProvider
    from patchgym.records import Call, Episode, Grade, Outcome, Reply, Submission, Task
    from patchgym.rollout.groups import Group
    from patchgym.settings import Settings
    from patchgym.training.display import format_training_time
    from patchgym.training.launch import train_recipe
    from patchgym.training.run import TrainResult
    from patchgym.training.task_sampler import TaskSampler

__all__ = [
    "AgentProgram", "Algorithm", "BudgetSpent", "Call", "Episode", "FaultError", "Grade", "Grader",
    "Group", "Grpo", "InputError", "Model", "Outcome", "PatchgymError", "Policy", "Reply", "Row",
    "Sampler", "Sandbox", "SandboxProvider", "Settings", "Submission", "Task", "TaskSampler",
    "TrainResult", "TrainingConfig", "evaluate", "format_training_time", "get_device_info",
    "load_recipe", "print_training_summary", "setup_training_environment", "train", "train_recipe",
]  # fmt: skip

_HOMES = {
    "algorithms.base": ("Algorithm", "Policy"),
    "algorithms.grpo": ("Grpo",),
    "api": ("evaluate", "print_training_summary", "setup_training_environment", "train"),
    "config.machine": ("get_device_info",),
    "config.recipe": ("load_recipe",),
    "config.training_config": ("TrainingConfig",),
    "errors": ("BudgetSpent", "FaultError", "InputError", "PatchgymError"),
    "learner.terms": ("Row",),
    "protocols": ("AgentProgram", "Grader", "Model", "Sampler", "Sandbox", "SandboxProvider"),
    "records": ("Call", "Episode", "Grade", "Outcome", "Reply", "Submission", "Task"),
    "rollout.groups": ("Group",),
    "settings": ("Settings",),
    "training.display": ("format_training_time",),
    "training.launch": ("train_recipe",),
    "training.run": ("TrainResult",),
    "training.task_sampler": ("TaskSampler",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"patchgym.{home}"), name)
    raise AttributeError(f"module 'patchgym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
