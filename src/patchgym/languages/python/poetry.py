"""Poetry's own notation for dependencies, as standard requirements."""

import re
from collections.abc import Mapping
from typing import Any


def requirements(table: Mapping[str, Any]) -> list[str]:
    """Those of a table such as `tool.poetry.group.dev.dependencies`, but no optional one."""
    lines = []
    for name, value in table.items():
        for option in value if isinstance(value, list) else [value]:
            fields = {"version": option} if isinstance(option, str) else option
            if name != "python" and not fields.get("optional"):
                lines.append(_requirement(name, fields))
    return lines


def specifier(constraint: str) -> str:
    """The standard has no "or", so alternatives become no limit."""
    if "|" in constraint:
        return ""
    clauses = re.findall(r"([<>=!~^]*)\s*v?(\d[\w.*+!-]*)", constraint)
    return ",".join(_clause(operator, version) for operator, version in clauses)


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return ("==" if operator in ("", "=") else operator) + version
    numbers = [int(number) for number in re.findall(r"(?:^|\.)(\d+)", version)]
    if operator == "~":
        fixed = min(len(numbers), 2)
    else:
        fixed = next((at for at, number in enumerate(numbers, 1) if number), len(numbers))
    limit = ".".join(map(str, [*numbers[: fixed - 1], numbers[fixed - 1] + 1]))
    return f">={version.removesuffix('.*')},<{limit}"


def _requirement(name: str, fields: Mapping[str, Any]) -> str:
    line = f"{name}[{','.join(fields['extras'])}]" if fields.get("extras") else name
    if "git" in fields:
        revision = fields.get("rev") or fields.get("tag") or fields.get("branch") or "HEAD"
        line += f" @ git+{fields['git']}@{revision}"
    elif "url" in fields:
        line += f" @ {fields['url']}"
    else:
        line += specifier(fields.get("version", ""))
    markers = [f"({fields['markers']})"] if "markers" in fields else []
    if "platform" in fields:
        markers.append(f"sys_platform == '{fields['platform']}'")
    for operator, version in re.findall(r"([<>=!~]+)([^,]+)", specifier(fields.get("python", ""))):
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        markers.append(f"{variable} {operator} '{version}'")
    return f"{line} ; {' and '.join(markers)}" if markers else line
