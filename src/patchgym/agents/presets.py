"""Ready settings for Codex CLI and mini-swe-agent."""

import json
import platform
from pathlib import Path

from patchgym import settings
from patchgym.agents.command import CommandAgent
from patchgym.agents.programs import alone, locate
from patchgym.errors import InputError
from patchgym.protocols import Sandbox
from patchgym.records import ProcessResult

_FOLDER = "/var/tmp/agent"  # Codex installs no apply_patch command under /tmp
_DAY_S = 86_400  # a busy sampler is no reason for the agent to give up


class _PresetSettings(settings.Settings):
    in_image: bool = False
    """The tasks' images have the program. Otherwise it is mounted from this machine."""
    arguments: tuple[str, ...] = ()
    """Further arguments of the program."""


_CODEX_HOME = f"{_FOLDER}/codex"
_CODEX_CONFIG = f"""\
model_provider = "patchgym"
sandbox_mode = "danger-full-access"  # it stands in our sandbox, where nobody is there to ask
approval_policy = "never"
allow_login_shell = false  # a login shell would drop the task's Python from PATH
check_for_update_on_startup = false
web_search = "disabled"
agents.enabled = false
skills.include_instructions = false
features = {{ apps = false, goals = false, plugins = false, view_image = false }}

[model_providers.patchgym]
name = "patchgym"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
stream_idle_timeout_ms = {_DAY_S * 1000}
"""


class Codex(CommandAgent):
    class Settings(_PresetSettings):
        program: str = "codex"
        """Its name on PATH, or its path."""
        instructions: str = (
            "You are a coding agent in a sandbox without network. Use the tools to solve the task. "
            "When it is done, answer in one sentence."
        )
        """The system prompt. Empty keeps Codex's own, which is far longer."""

    def __init__(self, settings: Settings) -> None:
        program, mounts = settings.program, []
        if not settings.in_image:
            native = _native_codex(locate(program, "npm install -g @openai/codex"))
            package = native.parent.parent  # which has ripgrep too
            if not (package / "codex-package.json").is_file():
                native = alone(native)
                package = native.parent
            program, mounts = str(native), [package]
        command = [program, "exec", "--skip-git-repo-check", "--model={model}"]
        command += ["-c", "model_providers.patchgym.base_url={url}/v1"]
        files = {f"{_CODEX_HOME}/config.toml": _CODEX_CONFIG}
        if settings.instructions:
            files[f"{_CODEX_HOME}/instructions.md"] = settings.instructions
            command += ["-c", f"model_instructions_file={_CODEX_HOME}/instructions.md"]
        command += [*settings.arguments, "-"]
        env = {"CODEX_HOME": _CODEX_HOME}
        filled = CommandAgent.Settings(command=command, env=env, files=files, mounts=mounts)
        super().__init__(filled)


def _native_codex(program: Path) -> Path:
    """npm's `codex` is a script that starts a static binary, which needs no Node."""
    if program.suffix != ".js":
        return program
    package, binary = program.parents[1], f"vendor/{platform.machine()}-*linux*/bin/codex"
    for scope in (package / "node_modules" / "@openai", package.parent):
        for found in scope.glob(f"codex-linux-*/{binary}"):
            return found
    raise InputError(f"agent.program: no Linux binary is in {package}; give that binary's path")


_TRAJECTORY = f"{_FOLDER}/trajectory.json"


class MiniSweAgent(CommandAgent):
    class Settings(_PresetSettings):
        program: str = "mini"
        """Its name on PATH, or its path, in a virtual environment of its own."""

    def __init__(self, settings: Settings) -> None:
        program, mounts = settings.program, []
        if not settings.in_image:
            found = locate(program, "pipx install mini-swe-agent")
            program, mounts = str(found), [found.parents[1]]
            if not (mounts[0] / "pyvenv.cfg").is_file():
                raise InputError(
                    f"agent.program: {found} is in no virtual environment, so it cannot be "
                    "mounted by itself. Install it with: pipx install mini-swe-agent"
                )
        command = [program, "--agent-class=default", "--model=openai/{model}", "--task={task}"]
        command += [f"--output={_TRAJECTORY}", "--cost-limit=0", "--config=mini.yaml"]
        command += ["--config=model.model_kwargs.api_base={url}/v1"]
        command += [f"--config=model.model_kwargs.timeout={_DAY_S}", *settings.arguments]
        env = {
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_GLOBAL_CONFIG_DIR": f"{_FOLDER}/mini",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        super().__init__(CommandAgent.Settings(command=command, env=env, mounts=mounts))

    async def answer(self, result: ProcessResult, sandbox: Sandbox) -> str | None:
        try:
            return str(json.loads(await sandbox.read(_TRAJECTORY))["info"]["submission"])
        except (OSError, ValueError, LookupError, TypeError):
            return None  # the model may have done anything to that file
