"""Prints docs/recipe.md from the settings classes."""

import json
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel
from pydantic_core import PydanticUndefined, to_jsonable_python

from patchgym import plugins
from patchgym.config.recipe import Recipe, SourceSettings

HEAD = """# Recipe reference

`python scripts/recipe_reference.py > docs/recipe.md` writes this page from the settings.
"""


def table_class(annotation: object) -> type[BaseModel] | None:
    options = (annotation, *get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)


def rows(settings: type[BaseModel], prefix: str = "", like: object = None) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        default = getattr(like, name, field.default)
        if field.exclude:
            continue
        if inner := table_class(field.annotation):
            if settings is SourceSettings:  # its tables are those of the recipe
                yield f"| `{name}` | unset | {field.description} |"
            elif settings is not Recipe:
                yield from rows(inner, f"{prefix}{name}.", default)
            continue
        shown = "required" if field.is_required() else "unset"
        if default not in (None, PydanticUndefined):
            shown = f"`{json.dumps(to_jsonable_python(default))}`"
        meaning = " ".join((field.description or "").split())
        options = get_args(field.annotation)
        words = [w for o in options for w in (o, *get_args(o)) if isinstance(w, str)]
        if words and not all(f"`{word}`" in meaning for word in words):
            meaning += f" One of {', '.join(f'`{word}`' for word in words)}."
        yield f"| `{prefix}{name}` | {shown} | {meaning} |"


def section(title: str, settings: type[BaseModel]) -> str:
    lines = [title, "", "| key | default | meaning |", "|---|---|---|", *rows(settings)]
    return "\n".join(lines) + "\n"


def page() -> str:
    parts = [HEAD, section("## Top level", Recipe)]
    for name, field in sorted(Recipe.model_fields.items()):
        if not (settings := table_class(field.annotation)):
            continue
        parts.append(section(f"## {name}", settings))
        kind = name.removesuffix("s") if name == "rewards" else name
        for short in plugins.BUILT_IN.get(kind, ()):
            options = getattr(plugins.find(kind, short), "Settings", None)
            if options and options.model_fields:
                parts.append(section(f'### With `name = "{short}"`', options))
    for name in ("cispo", "distill"):
        own = plugins.find("algorithm", name).Settings
        shared = tuple(f"| `{key}` " for key in Recipe().grpo.model_dump())
        lines = section(f"## {name}", own).splitlines()
        lines = [line for line in lines if not line.startswith(shared)]
        lines[1:1] = ["", "Besides those of [`grpo`](#grpo) that [apply](algorithms.md):"]
        parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
