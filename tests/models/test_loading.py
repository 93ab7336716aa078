import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.tiny_models import tiny_config, tiny_model, tiny_settings

from patchgym.errors import InputError
from patchgym.models.families import GENERIC, family_of
from patchgym.models.hardware import apply_hardware, resolve_hardware
from patchgym.models.loading import (
    StoredWeights,
    empty_model,
    load_config,
    load_text_model,
    load_tokenizer,
)
from patchgym.models.locating import locate_model
from patchgym.models.settings import ModelSettings


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "run" / "model")


def by_shards(settings):
    model = empty_model(load_config(settings), torch.float32).to_empty(device="cpu")
    model.tie_weights()
    StoredWeights(locate_model(settings)).fill(model)


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ({"avx2": True}, "float32"),
        ({"avx512_bf16": True}, "bfloat16"),
        ({"amx_bf16": 1}, "bfloat16"),
    ],
)
def test_a_cpu_gets_bfloat16_only_with_instructions_for_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert resolve_hardware(ModelSettings(device="cpu")).dtype == dtype


def test_threads_follow_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert resolve_hardware(ModelSettings()).threads == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert resolve_hardware(ModelSettings()).threads == 3
    assert resolve_hardware(ModelSettings(threads=5)).threads == 5


def test_a_missing_device_is_refused():
    with pytest.raises(InputError, match="is 'cuda:99', but"):
        resolve_hardware(ModelSettings(device="cuda:99"))


def test_cuda_attention_never_goes_to_cudnn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    apply_hardware(tiny_settings("any", device="cuda"), deterministic=False)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_run_folder_names_its_model(folder):
    assert locate_model(tiny_settings(folder.parent)).base == str(folder)


def test_wrong_folders_are_explained(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        load_config(tiny_settings(tmp_path))
    with pytest.raises(InputError, match="does not exist"):
        load_config(tiny_settings(tmp_path / "absent"))


def test_an_unknown_hub_model_is_explained():
    with pytest.raises(InputError, match=r"cannot load nobody/nothing: .* Check model\.name"):
        load_config(ModelSettings(name="nobody/nothing"), local_only=True)


@pytest.mark.parametrize("load", [load_text_model, by_shards])
def test_a_cut_off_or_incomplete_checkpoint_is_refused(folder, load):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged or cut off"):
        load(tiny_settings(folder))
    save_file(weights | {"model.norm.weight": torch.ones(5)}, path)
    with pytest.raises(InputError, match="cannot load"):
        load(tiny_settings(folder))
    del weights["model.norm.weight"]
    save_file(weights, path)
    with pytest.raises(InputError, match=r"lacks .* model\.norm\.weight"):
        load(tiny_settings(folder))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path, folder):
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(tiny_settings(tmp_path))


def test_code_that_comes_with_a_model_never_runs(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never runs code"):
        load_config(tiny_settings(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "qwen3_5", "generic"])
def test_the_family_is_found_from_the_config(family):
    assert family_of(tiny_config(family)).name == family


def test_a_sliding_window_goes_to_the_generic_path():
    assert family_of(transformers.MistralConfig(sliding_window=None)).name == "llama"
    assert family_of(transformers.MistralConfig(sliding_window=4096)) is GENERIC
    with pytest.raises(InputError, match="sliding"):
        family_of(transformers.MistralConfig(sliding_window=4096), "llama")


def test_a_plugin_adds_a_family(tmp_path):
    (tmp_path / "own.py").write_text(
        "from patchgym.models.families import Family\nOLMO = Family('olmo', ('olmo2',))"
    )
    assert family_of(transformers.Olmo2Config(), f"{tmp_path}/own.py:OLMO").shares_prefixes


def test_a_cached_hub_model_loads_without_a_network(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    tiny_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for way_out in ("socket.getaddrinfo", "socket.socket.connect"):
        monkeypatch.setattr(way_out, lambda *_, **__: pytest.fail("it asked the hub"))
    settings = tiny_settings("someone/tiny")
    assert load_text_model(settings).config.vocab_size == len(load_tokenizer(settings))
    by_shards(settings)
