"""What differs between two stored recipes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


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
