"""Each extra can be installed, alone and with all the others. Only metadata is fetched."""

import subprocess
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
EXTRAS = list(tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"])


@pytest.mark.parametrize("extras", [*([name] for name in EXTRAS), EXTRAS], ids="+".join)
def test_it_resolves(extras):
    command = [find_uv_bin(), "pip", "compile", PROJECT, "--python-version=3.12", "--no-header"]
    command += [f"--extra={name}" for name in extras]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert ("vllm==0.32" in result.stdout) == ("vllm" in extras)
