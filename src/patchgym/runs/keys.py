"""What is special about some keys of a recipe, and what differs between two stored recipes."""

import json
from collections.abc import Iterator, Mapping
from enum import Flag, auto
from typing import Any


class Trait(Flag):
    RESUMES = auto()
    """A training run may go on with another value. Models and data are compared by digest."""
    EVAL_RESUMES = auto()
    COMPARES = auto()
    """`gate` compares two evaluations that differ in it. Their tasks are compared by digest."""
    CONTENDS = auto()
    """The same for two evaluations that had the same number of attempts."""
    LIMIT = auto()
    """Scores from before a change may not compare with those after it."""
    EPISODE = auto()
    """A table that `--recipe` hands to the commands that train nothing."""
    REACHES_OUTSIDE = auto()
    """It opens this machine, or another, to a sandbox. A run folder may not choose it."""
    PATH = auto()
    """It starts at the recipe's folder, as every key that ends in `path` does."""
    PROGRAM = auto()
    """The same, but without a slash it is found on PATH."""
    SPEED = RESUMES | EVAL_RESUMES | COMPARES


_KEYS = {
    Trait.SPEED: "rollout model.threads sampler.urls sandbox.capacity sandbox.hosts",
    Trait.RESUMES: """cluster learner logging sampler sandbox budgets eval.every eval.patience
        model.device model.dtype model.gradient_checkpointing
        agent.mounts agent.program agent.in_image data.path data.eval_path
        tasks.path tasks.allow_changed_environments tasks.require_controls
        train.steps train.epochs train.checkpoint_every train.keep_checkpoints
        train.max_logprob_gap optimizer.schedule optimizer.warmup_steps""",
    Trait.EVAL_RESUMES: "model.name show_tests",
    Trait.COMPARES: "model sampler served_name trained_in seed split limit hint show_tests",
    Trait.CONTENDS: "agent sampling chat budgets",
    Trait.LIMIT: "budgets sandbox.limits sandbox.ttl_s",
    Trait.EPISODE: "agent sampling budgets chat sandbox grader rewards",
    Trait.REACHES_OUTSIDE: """sandbox.hosts sandbox.run_options sandbox.build_network sandbox.env
        agent.mounts agent.program chat.template""",
    Trait.PATH: "model.name chat.template agent.mounts sampler.folder distill.teacher",
    Trait.PROGRAM: "agent.program sampler.python",
}


def keys_with(trait: Trait) -> tuple[str, ...]:
    return tuple(key for traits, keys in _KEYS.items() if trait in traits for key in keys.split())


def differences(
    before: Mapping[str, Any], now: Mapping[str, Any], ignore: tuple[str, ...] = ()
) -> list[str]:
    """One phrase for each key. `ignore` names keys, such as `model.threads`, or whole tables."""
    return [
        f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
        for key, (old, new) in changed_keys(before, now).items()
        if not within(key, ignore)
    ]


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value, by dotted key."""
    old, new = dict(_flat(before)), dict(_flat(now))
    pairs = {key: (old.get(key), new.get(key)) for key in sorted(old | new)}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def within(key: str, names: tuple[str, ...]) -> bool:
    """Whether the key is one of these, or lies in a table that is."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
