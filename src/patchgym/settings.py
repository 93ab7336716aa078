"""The base of every table of settings, and messages for the mistakes people make in them."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from patchgym.errors import InputError


class Settings(BaseModel):
    """Frozen and strict about keys. A field's docstring is its entry in the recipe reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known = cls.model_fields
        folded = {plain_key(k) if plain_key(k) in known else k: item for k, item in table.items()}
        if len(folded) < len(table):
            raise ValueError("a key stands twice, in different letter case; remove one")
        if cls.model_config.get("extra") == "forbid":
            for key in folded:
                if key not in known:
                    raise ValueError(f"unknown key {key!r}; {suggest(key, known)}")
        return folded

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These values, for the keys that were not given."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={key: defaults[key] for key in unset})

    @classmethod
    def check(cls, table: object, where: str) -> Self:
        """Validate `table`, or raise an InputError that starts with `where`."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise InputError(f"{where}: {explain(error)}") from None


def plain_key(key: str) -> str:
    return str(key).lower().replace("-", "_")


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a mistyped name."""
    names = sorted(known)
    transposed = [name for name in names if sorted(name) == sorted(str(word).lower())]
    if close := transposed or get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    if not names:
        return "remove it"
    return f"choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}"


def explain(error: ValidationError) -> str:
    """Pydantic's findings as `place: cause`, without its links and type names."""
    findings = []
    for problem in error.errors()[:5]:
        place = ".".join(str(part) for part in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            cause = "missing; add it"
        elif problem["type"] in ("tuple_type", "list_type"):
            given = str(problem["input"])[:80]
            cause = f'{given!r} is not a list; write one as ["a", "b"], and quote that in a shell'
        elif problem["type"] != "value_error":
            cause += f", not {str(problem['input'])[:80]!r}"
        findings.append(f"{place}: {cause}" if place else cause)
    return "; ".join(findings)


def cache_dir() -> Path:
    """Where environments and other things that can be rebuilt are kept."""
    if chosen := os.environ.get("PATCHGYM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchgym"
