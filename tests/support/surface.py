"""Prints the public surface, a line for each part: `python -m support.surface`, from tests/."""

import dataclasses
import inspect
from typing import get_args

import typer
from pydantic import BaseModel

import patchgym
from patchgym import plugins, protocols, records
from patchgym.cli.main import app
from patchgym.config.recipe import Recipe
from patchgym.evaluation.settings import BaselineSettings
from patchgym.gateway.app import ROUTES
from patchgym.gateway.serving import ServeSettings
from patchgym.grading.repair import RepairGrader
from patchgym.models.families import Family
from patchgym.runs.folder import RunFolder
from patchgym.sandbox.pipes import Pipes, ProcessPipes
from patchgym.sandbox.session import Session
from patchgym.tasks.make import MakeSettings

RECORDS = (
    "Environment", "Fault", "Lease", "Limits", "Location", "ProcessResult", "Sample",
    "SampleRequest", "SandboxSpec", "ShellResult", "TestPlan", "ToolCall", "Try",
)  # fmt: skip
READERS = ("__init__", "events", "metric_rows", "episodes")


def surface():
    lines = []
    for name in patchgym.__all__:
        lines += _described(name, getattr(patchgym, name))
    for name in RECORDS:
        lines += _described(f"records.{name}", getattr(records, name))
    lines += _described("protocols.Weights", protocols.Weights)
    lines.append(f"grading.repair.RepairGrader{_call(RepairGrader)}")
    lines += _described("grading.repair.RepairGrader.Settings", RepairGrader.Settings)
    lines += _described("sandbox.pipes.Pipes", Pipes)
    lines += _described("sandbox.pipes.ProcessPipes", ProcessPipes)
    lines.append(f"sandbox.session.Session.open{_call(Session.open)}")
    lines += _described("models.families.Family", Family)
    lines += [f"runs.folder.RunFolder.{name}{_call(getattr(RunFolder, name))}" for name in READERS]
    lines += _commands(typer.main.get_command(app), "patchgym")
    lines += _tables(Recipe, "recipe")
    own = BaselineSettings.model_fields.keys() - Recipe.model_fields.keys()
    lines.append(f"eval --set: {' '.join(sorted(own))}")
    lines.append(f"serve --set: {' '.join(ServeSettings.model_fields)}")
    lines += _tables(MakeSettings, "tasks make --set")
    for kind, names in plugins.BUILT_IN.items():
        for name in names:
            options = getattr(plugins.find(kind, name), "Settings", patchgym.Settings)
            lines += _tables(options, f"{kind} {name}")
    return [*lines, *(f"route {route}" for route in ROUTES)]


def _described(name, thing):
    if not isinstance(thing, type):
        return [f"{name}{_call(thing)}"]
    if issubclass(thing, BaseModel):
        derived = [key for key, value in vars(thing).items() if isinstance(value, property)]
        return [f"{name}: {' '.join([*thing.model_fields, *derived])}".strip()]
    if dataclasses.is_dataclass(thing):
        return [f"{name}: {' '.join(field.name for field in dataclasses.fields(thing))}"]
    if issubclass(thing, Exception):
        own = _call(thing.__init__) if "__init__" in vars(thing) else ""
        return [f"{name}{own} extends {thing.__base__.__name__}"]
    members = [key for key in vars(thing) if key == "__call__" or not key.startswith("_")]
    members += inspect.get_annotations(thing)
    return [f"{name}.{key}{_call(getattr(thing, key, None))}" for key in dict.fromkeys(members)]


def _call(function):
    """Its arguments and their defaults, without the annotations."""
    if not callable(function):
        return ""
    parts = inspect.signature(function).parameters.values()
    bare = [part.replace(annotation=part.empty) for part in parts if part.name != "self"]
    return f"{inspect.Signature(bare)}{' async' if inspect.iscoroutinefunction(function) else ''}"


def _commands(command, name):
    words = [
        "/".join(part.opts) if part.param_type_name == "option" else part.name.upper()
        for part in command.params
    ]
    yield " ".join([name, *words])
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _tables(settings, name):
    fields = {key: field for key, field in settings.model_fields.items() if not field.exclude}
    yield f"{name}: {' '.join(fields)}".strip()
    for key, field in fields.items():
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from _tables(option, f"{name}.{key}")


if __name__ == "__main__":
    print(*surface(), sep="\n")
