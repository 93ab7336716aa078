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
    from patchgym.training.task_samplers.base import TaskSampler

__all__ = [
    "AgentProgram", "Algorithm", "BudgetSpent", "Call", "Episode", "FaultError", "Grade", "Grader",
    "Group", "Grpo", "InputError", "Model", "Outcome", "PatchgymError", "Policy", "Reply", "Row",
    "Sampler", "Sandbox", "SandboxProvider", "Settings", "Submission", "Task", "TaskSampler",
    "TrainResult", "TrainingConfig", "evaluate", "format_training_time", "get_device_info",
    "load_recipe", "print_training_summary", "setup_training_environment", "train", "train_recipe",
]  # fmt: skip

# Searched in this order, so that a name costs no heavier import than its own.
_HOMES = (
    "errors", "settings", "records", "protocols", "learner.terms", "training.task_samplers.base",
    "rollout.groups", "algorithms.base", "algorithms.grpo", "config.recipe",
    "config.training_config", "training.display", "config.machine", "training.launch", "api",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"patchgym.{home}"), name, None):
            return found
    raise AttributeError(f"module 'patchgym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
