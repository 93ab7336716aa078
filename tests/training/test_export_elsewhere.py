"""A trained SmolLM2 in the real llama.cpp, Ollama and transformers 4."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from support.chats import SMOL
from support.services import llama_server
from transformers import AutoModelForCausalLM, AutoTokenizer

from patchgym import InputError, load_recipe, train_recipe
from patchgym.training.export import export_run
from patchgym.training.export.gguf import Converter

pytestmark = pytest.mark.full

ASKED = [{"role": "user", "content": "Fix this:\ndef total(a):\n    return a - 1234"}]
TALK = [
    {"role": "system", "content": 'Be "brief".'},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    *ASKED,
]
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True)
whole = model.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[0].tolist()
print(json.dumps([transformers.__version__, model.config.rope_theta, whole]))
"""
IN_OLLAMA = """
export HOME=$1 OLLAMA_NO_CLOUD=1
ollama serve >&2 &
until ollama list >&2; do sleep 1; done
ollama create trained -f "$2/Modelfile" >&2
for request in "${@:4}"; do "$3" -c '
import httpx, sys
print(httpx.post("http://127.0.0.1:11434/api/chat", content=sys.argv[1], timeout=600, trust_env=False).text)
' "$request"; done
"""  # noqa: E501


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


def greedy(folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    whole = model.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[0].tolist()
    return ids, whole[len(ids) :]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    row = {"messages": [*ASKED, {"role": "assistant", "content": "The sign is wrong, so add."}]}
    (folder / "rows.jsonl").write_text(json.dumps(row))
    (folder / "recipe.toml").write_text(
        f'algorithm = "sft"\nmodel = {{name = "{SMOL}", dtype = "float32"}}\n'
        'data.path = "rows.jsonl"\ntrain = {steps = 1, batch_size = 1}\n'
        "optimizer.learning_rate = 3e-4\n"
    )
    train_recipe(load_recipe(folder / "recipe.toml"), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def export(run):
    return export_run(run, run.parent / "export", gguf=Converter.find(None, None))["out"]


@pytest.fixture(scope="module")
def expected(export):
    prompt, reply = greedy(export, ASKED)
    assert reply != greedy(SMOL, ASKED)[1]
    return prompt, reply


def completion(url, messages):
    """Through the template and the vocabulary that the GGUF file holds."""
    with httpx.Client(base_url=url, timeout=600) as client:
        text = client.post("/apply-template", json={"messages": messages}).json()["prompt"]
        prompt = client.post("/tokenize", json={"content": text, "add_special": True}).json()
        request = {"prompt": text, "temperature": 0, "n_predict": 32, "return_tokens": True}
        return prompt["tokens"], client.post("/completion", json=request).json()["tokens"]


@needs("llama-server")
def test_llama_cpp_gives_the_same_greedy_tokens(export, expected):
    url = llama_server(export / "model.gguf")
    assert completion(url, ASKED) == expected
    assert completion(url, TALK) == greedy(export, TALK)


@needs("llama-server")
def test_a_quantised_file_is_smaller_and_answers(run, export, expected, tmp_path):
    with pytest.raises(InputError, match=r"has no 'Q9'; it has .*Q4_K_M"):
        Converter.find(None, "Q9")
    file = export_run(run, tmp_path, gguf=Converter.find(None, "q8_0"))["gguf"]
    assert list(tmp_path.glob("*.gguf")) == [file]
    assert file.stat().st_size < (export / "model.gguf").stat().st_size / 3
    assert completion(llama_server(file), ASKED)[1][0] == expected[1][0]  # later ones may differ


@needs("ollama")
def test_ollama_writes_the_same_prompts_and_reply(export, expected, tmp_path):
    options = {"temperature": 0, "num_predict": 32, "num_ctx": 512, "num_thread": 1}
    common = {"model": "trained", "stream": False, "options": options}
    requests = [{"messages": each, "_debug_render_only": True} for each in (ASKED, TALK)]
    requests = [json.dumps(common | each) for each in (*requests, {"messages": ASKED})]
    offline = "bwrap --dev-bind / / --proc /proc --unshare-net --unshare-pid --die-with-parent"
    script = ["bash", "-c", IN_OLLAMA, "-", tmp_path, export, sys.executable, *requests]
    output = subprocess.check_output([*offline.split(), *script], timeout=900)
    *rendered, answer = map(json.loads, output.splitlines())
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert [each["_debug_info"]["rendered_template"] for each in rendered] == [
        tokenizer.apply_chat_template(each, add_generation_prompt=True, tokenize=False)
        for each in (ASKED, TALK)
    ]
    assert answer["message"]["content"] == tokenizer.decode(expected[1], skip_special_tokens=True)


def test_transformers_4_gives_the_same_greedy_tokens(export, expected, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    old = ["transformers==4.57.*", "tokenizers==0.22.*", "huggingface-hub==0.36.*"]
    subprocess.run([*install, "--no-deps", *old], check=True)
    installed = Path(torch.__file__).parents[1]  # comes later on the path
    (next(tmp_path.glob("lib/*/site-packages")) / "torch.pth").write_text(str(installed))
    output = subprocess.check_output([python, "-c", IN_TRANSFORMERS_4, export, json.dumps(ASKED)])
    version, rope_theta, whole = json.loads(output)
    assert (version[:4], rope_theta, whole) == ("4.57", 100_000, [*expected[0], *expected[1]])
