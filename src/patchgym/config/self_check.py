"""`doctor` tries the device on a small random model: its kernels, both samplers and an update."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from patchgym.algorithms.grpo import Grpo, grpo_terms
from patchgym.errors import PatchgymError, cleaning_up, describe
from patchgym.files import scratch_folder
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.learner.terms import Row
from patchgym.models.attention import tree_attention
from patchgym.models.forest import Forest
from patchgym.models.hardware import apply_hardware, torch_dtype
from patchgym.models.settings import LoraSettings, ModelSettings
from patchgym.protocols import Sampler
from patchgym.records import Call, Episode, SampleRequest
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.sampling.settings import EmbeddedSettings
from patchgym.sampling.vllm.installing import find_vllm
from patchgym.sampling.vllm.sampler import VllmSampler
from patchgym.sampling.vllm.settings import VllmSettings

_HEADS, _KEY_HEADS, _WIDTH = 4, 2, 128
_LARGEST_ERROR, _LARGEST_GAP = 0.04, 0.1  # that half precision explains
_VLLM_CACHE_BYTES = 1 << 28
_PROMPT = tuple(range(300))


async def check_device() -> dict[str, dict[str, Any]]:
    """Each check is `{"ok": bool, "detail": what it found, "seconds": float}`."""
    report: dict[str, dict[str, Any]] = {}

    async def note(name: str, check: Awaitable[str]) -> None:
        began = time.monotonic()
        try:
            report[name] = {"ok": True, "detail": await check}
        except Exception as error:
            report[name] = {"ok": False, "detail": describe(error)}
        report[name]["seconds"] = round(time.monotonic() - began, 1)

    with scratch_folder() as folder:
        model = apply_hardware(ModelSettings(name=str(folder)), deterministic=False)
        _save_random_model(folder)
        trial, vllm = _Trial(model), _small_vllm(model)
        async with cleaning_up(vllm.close):
            starting = find_vllm() and asyncio.create_task(vllm.start())  # while kernels compile
            await note("attention", asyncio.to_thread(_attention, model))
            await note("sampler", trial.sample())
            await note("update", trial.update())
            if starting:
                await note("weight_sync", trial.publish_to(vllm, starting))
    return report


def _save_random_model(folder: Path) -> None:
    config = transformers.Qwen3Config(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=_HEADS,
        num_key_value_heads=_KEY_HEADS,
        head_dim=_WIDTH,
        initializer_range=0.1,  # large enough that a wrong context shows in the log-probs
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)


def _small_vllm(model: ModelSettings) -> VllmSampler:
    quick = "--enforce-eager", f"--kv-cache-memory-bytes={_VLLM_CACHE_BYTES}"
    return VllmSampler(VllmSettings(context=512, gpu_memory=0.2, arguments=quick), model)


def _attention(model: ModelSettings) -> str:
    """Against a dense mask in float32. A second length is compiled as all later ones are."""
    errors = []
    for stem in (_PROMPT[:100], _PROMPT):
        forest, _ = Forest.grow([stem + (branch,) * 60 for branch in range(3)], [()] * 3)
        given = [
            torch.randn(1, heads, len(forest), _WIDTH).to(model.device, torch_dtype(model))
            for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)
        ]
        query, key, value = given = [each.requires_grad_() for each in given]
        places, ends = torch.arange(len(forest)), torch.from_numpy(forest.ends)
        mask = ((places <= places[:, None]) & (places[:, None] < ends)).to(model.device)
        plain = torch.nn.functional.scaled_dot_product_attention(
            query.float(), key.float(), value.float(), mask, enable_gqa=True
        ).transpose(1, 2)
        tree, _ = tree_attention(None, query, key, value, None, forest=forest, scaling=_WIDTH**-0.5)
        grad = torch.randn_like(plain)
        both = [(out, *torch.autograd.grad(out, given, grad.to(out))) for out in (tree, plain)]
        errors += [(a - b).float().norm() / b.float().norm() for a, b in zip(*both, strict=True)]
    error = torch.stack(errors).max().item()
    found = f"tree attention and its gradients differ from plain attention's by {error:.1e}"
    return _require(error < _LARGEST_ERROR, found)


class _Trial:
    """Each method builds on what those before it have left."""

    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._calls: list[Call] = []
        self._trained: list[Learner] = []

    async def sample(self) -> str:
        sampler = EmbeddedSampler(EmbeddedSettings(cache_tokens=4096), self._model)
        async with cleaning_up(sampler.close):
            await sampler.start()
            self._calls = await _calls(sampler)
        return _same_policy(self._learner(lora=True), self._calls, "the embedded sampler")

    async def update(self) -> str:
        _require(bool(self._calls), "not tried, as there are no samples")
        advantages, gains = [1.0, -1.0] * (len(self._calls) // 2), []
        episodes = [Episode(id="", task_id="", calls=(call,)) for call in self._calls]
        for lora in (True, False):
            learner = self._learner(lora)
            learner.begin(OptimizerSettings(learning_rate=1e-2), steps=1)
            learner.backward(grpo_terms(list(zip(episodes, advantages, strict=True)), Grpo()))
            learner.apply()
            gain = (_shifts(learner, self._calls).T * torch.tensor(advantages)).mean().item()
            gains.append(gain)
            self._trained.append(learner)
        found = "a GRPO step moves log-probs towards the reward by {:.2f} (LoRA) and {:.2f} (full)"
        # So far, that a sampler which kept the old weights fails.
        return _require(all(gain > 2 * _LARGEST_GAP for gain in gains), found.format(*gains))

    async def publish_to(self, vllm: Sampler, starting: Awaitable[None]) -> str:
        await starting
        _require(len(self._trained) == 2, "not tried, as there is no update")
        for version, learner in enumerate(self._trained, 1):
            torch.cuda.empty_cache()
            awake = self._free_bytes()
            await vllm.pause()
            freed = self._free_bytes() - awake
            is_freed = self._model.device == "cpu" or freed >= _VLLM_CACHE_BYTES // 2
            _require(is_freed, f"vLLM freed only {freed >> 20} MiB in its sleep")
            await vllm.publish(learner.weights(), version)
            found = _same_policy(learner, await _calls(vllm), "vLLM")
        return f"after sleep, an adapter and full weights, {found}"

    def _learner(self, lora: bool) -> Learner:
        model = self._model.model_copy(update={"lora": LoraSettings(enabled=lora)})
        return Learner(model, LearnerSettings(), seed=0)

    def _free_bytes(self) -> int:
        return 0 if self._model.device == "cpu" else torch.cuda.mem_get_info()[0]


async def _calls(sampler: Sampler) -> list[Call]:
    requests = (SampleRequest(_PROMPT, 16, seed) for seed in range(8))
    samples = await asyncio.gather(*map(sampler.sample, requests))
    return [Call(prompt_ids=_PROMPT, sampled_ids=s.token_ids, logprobs=s.logprobs) for s in samples]


def _shifts(learner: Learner, calls: Sequence[Call]) -> torch.Tensor:
    """The learner's log-probs less the sampler's: [calls, tokens]."""
    scored = torch.stack([each.logprobs for each in learner.score(list(map(Row.of, calls)))])
    return scored - torch.tensor([call.logprobs for call in calls])


def _same_policy(learner: Learner, calls: Sequence[Call], name: str) -> str:
    gap = _shifts(learner, calls).abs().mean().item()
    return _require(gap < _LARGEST_GAP, f"{name} and the learner differ by {gap:.1e} in log-prob")


def _require(holds: bool, found: str) -> str:
    if not holds:
        raise PatchgymError(found)
    return found
