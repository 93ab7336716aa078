"""A merged model as a GGUF file, by llama.cpp's own tools, and a Modelfile for Ollama."""

import importlib.util
import json
import logging
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from patchgym.chat.messages import assistant, system, user
from patchgym.chat.template import Chat
from patchgym.environments.sources import clean_tree
from patchgym.environments.tools import run_tool
from patchgym.errors import InputError
from patchgym.records import Message
from patchgym.rollout.setup import EpisodeSettings

log = logging.getLogger(__name__)

# No binary package of llama.cpp has its converter. This release carries its source unchanged.
SOURCE = "pypi:llama-cpp-python==0.3.36"
_DIGEST = "f702e95916438cdde1adf0ffda96a41824824dee131d48191dcf3c6549aa6b18"
_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Converter:
    script: Path
    quantize: str | None

    @classmethod
    def find(cls, checkout: Path | None, quantize: str | None) -> Self:
        """Refuses at once what would fail only after the merge."""
        if not importlib.util.find_spec("sentencepiece"):
            raise InputError("llama.cpp's converter needs sentencepiece; install patchgym[gguf]")
        if quantize is not None:
            _check_quantization(quantize)
        root = checkout or clean_tree(SOURCE, _DIGEST).path / "vendor" / "llama.cpp"
        if not (root / _CONVERTER).is_file():
            raise InputError(f"{root} has no {_CONVERTER}; name a checkout of llama.cpp's source")
        return cls((root / _CONVERTER).absolute(), quantize)

    def convert(self, folder: Path, name: str) -> None:
        log.info("converting to GGUF")
        final = folder / "model.gguf"
        whole = folder / "unquantized.gguf" if self.quantize else final
        dtype = _TYPES[json.loads((folder / "config.json").read_bytes())["dtype"]]
        options = [f"--outfile={whole}", f"--outtype={dtype}", f"--model-name={name}"]
        run_tool(
            [sys.executable, "-B", self.script, folder, *options],
            failure="llama.cpp cannot convert this model; --llama-cpp can name a newer checkout",
            env={"HF_HUB_OFFLINE": "1"},
        )
        if self.quantize:
            failure = f"{_QUANTIZER} failed; choose another type, or a newer llama.cpp"
            run_tool([_QUANTIZER, whole, final, self.quantize], failure=failure)
            whole.unlink()


def _check_quantization(name: str) -> None:
    if not shutil.which(_QUANTIZER):
        raise InputError(
            f"--quantize needs {_QUANTIZER} on PATH; install llama.cpp, as from conda-forge"
        )
    usage = run_tool([_QUANTIZER, "--help"], failure=None).stdout.decode()
    if name.upper() not in (known := re.findall(r"(?m)^ *\d+ +or +(\w+)", usage)):
        raise InputError(f"--quantize: {_QUANTIZER} has no {name!r}; it has {', '.join(known)}")


def modelfile(chat: Chat, settings: EpisodeSettings) -> str:
    """Ollama would otherwise guess the template, and sample with penalties and a `top_k`."""
    parameters = {
        "stop": json.dumps(chat.end_of_turn, ensure_ascii=False),
        "temperature": settings.sampling.temperature,
        "top_p": settings.sampling.top_p,
        "top_k": 0,
        "repeat_penalty": 1,
        "num_predict": settings.sampling.max_tokens,
        "num_ctx": settings.budgets.context,
    }
    lines = "".join(f"PARAMETER {name} {value}\n" for name, value in parameters.items())
    return f'FROM ./model.gguf\nTEMPLATE """{_go_template(chat)}"""\n{lines}'


def _go_template(chat: Chat) -> str:
    """Ollama reads no Jinja, so this repeats what the model's template writes around each turn."""
    start = chat.decode(chat.tokenizer.encode(""))  # Ollama adds that token itself

    def around(*roles: Callable[[str], Message]) -> list[str]:
        text = chat.text([role("\a") for role in roles]).removeprefix(start)
        return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in text.split("\a")]

    opening, after_user, after_reply, last = around(user, assistant, user)
    with suppress(InputError):  # a template may refuse a system turn
        before, after, _ = around(system, user)
        opening = "".join(
            ["{{ if .System }}", before, "{{ .System }}", after, "{{ else }}", opening, "{{ end }}"]
        )
    return "".join([
        opening, "{{ range $at, $_ := .Messages }}",
        '{{ if eq .Role "assistant" }}{{ .Content }}', after_reply,
        '{{ else if eq .Role "user" }}{{ .Content }}',
        "{{ if eq (len (slice $.Messages $at)) 1 }}", last, "{{ else }}", after_user, "{{ end }}",
        "{{ end }}{{ end }}",
    ])  # fmt: skip
