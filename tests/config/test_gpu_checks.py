"""What a GPU user is told. The driver and its version are stand-ins."""

import pytest
import torch
from support.training import prompt_recipe

from patchgym import InputError, load_recipe, train_recipe
from patchgym.config import self_check
from patchgym.config.preflight import check_gpu
from patchgym.models import cuda
from patchgym.sampling import choosing


@pytest.mark.parametrize(
    ("driver", "built", "words"),
    [
        (None, "13.0", "no NVIDIA driver"),
        ((12, 4), None, "built without CUDA"),
        ((12, 4), "13.0", "built for CUDA 13.0, and the driver runs only CUDA 12.4"),
        ((12, 4), "12.8", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_recipe_never_falls_back(tmp_path, model, monkeypatch, driver, built, words):
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recipe = load_recipe(prompt_recipe(tmp_path, model, {"model.device": "cuda"}))
    with pytest.raises(InputError, match=words):
        train_recipe(recipe, tmp_path / "run")


def test_a_missing_compiler_is_named_before_a_model_loads(tmp_path, model, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(InputError, match="the C compiler absent-cc"):
        check_gpu(load_recipe(prompt_recipe(tmp_path, model, {"model.device": "cuda"})))


@pytest.mark.parametrize(
    ("device", "python", "chosen"),
    [("cuda", "python", "vllm"), ("cuda", None, "embedded"), ("cpu", "python", "embedded")],
)
def test_auto_is_vllm_on_a_gpu_that_has_it(tmp_path, model, monkeypatch, device, python, chosen):
    monkeypatch.setattr(choosing, "find_vllm", lambda: python)
    changes = {"model.device": device, "sampler.name": "auto", "deterministic": False}
    assert load_recipe(prompt_recipe(tmp_path, model, changes)).sampler.name == chosen


@pytest.mark.full
async def test_the_self_check_passes_here_and_notices_wrong_attention(monkeypatch):
    monkeypatch.setattr(self_check, "find_vllm", lambda: None)
    report = await self_check.check_device()
    assert [name for name in report if report[name]["ok"]] == ["attention", "sampler", "update"]
    right = self_check.tree_attention
    monkeypatch.setattr(
        self_check, "tree_attention", lambda *a, **k: right(*a, **k | {"scaling": 1})
    )
    assert not (await self_check.check_device())["attention"]["ok"]
