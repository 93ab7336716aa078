"""One prefix tree against one row for each call, on a small model of Qwen3.5's class.

It has three delta-net layers to one of attention, as the real ones do. Both sides go through the
learner, with all weights trained, so that they differ in nothing but the sharing.
"""

import random
import tempfile
from pathlib import Path

import torch
from transformers import Qwen3_5TextConfig

from benchmarks.growth.meter import Figures, apart, metered
from benchmarks.growth.models import VOCABULARY, saved
from patchgym.algorithms.sft import sft_terms
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.terms import Row
from patchgym.models.hardware import apply_hardware
from patchgym.models.settings import LoraSettings
from patchgym.records import Call

_EPISODES, _CALLS, _SHARED, _SAMPLED, _OBSERVED = 8, 6, 1000, 40, 80
_CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def measure() -> Figures:
    return apart(_compare)


def _compare() -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        model = saved(Path(scratch), Qwen3_5TextConfig(**_CONFIG))
        whole = {"lora": LoraSettings(enabled=False), "gradient_checkpointing": False}
        apply_hardware(model, deterministic=False)
        learner = Learner(model.model_copy(update=whole), LearnerSettings(), seed=0)
    terms = sft_terms(_rows())
    learner.backward(terms[:1])  # the first pass pays for lazy set-up
    figures: Figures = {}
    gradients = {}
    for name, batches in {"tree": [terms], "rows": [[term] for term in terms]}.items():
        learner.discard()
        with metered(figures, name):
            figures[f"{name}_tokens"] = sum(learner.backward(each)["tokens"] for each in batches)
        gradients[name] = [weight.grad.clone() for weight in learner.policy.trained().values()]

    pairs = zip(gradients["tree"], gradients["rows"], strict=True)
    error = float(torch.stack([(tree - rows).norm() / rows.norm() for tree, rows in pairs]).max())
    assert error < 1e-3, f"a weight's gradients differ by {error:.1e} of their norm"
    return figures | {
        "gradient_error": error,
        "token_ratio": round(figures["rows_tokens"] / figures["tree_tokens"], 1),
        "speedup": round(figures["rows_cpu_s"] / figures["tree_cpu_s"], 1),
    }


def _rows() -> list[Row]:
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(VOCABULARY), k=count))

    shared, rows = tokens(_SHARED), []
    for _ in range(_EPISODES):
        prompt = shared
        for _ in range(_CALLS):
            rows.append(Row.of(Call(prompt_ids=prompt, sampled_ids=tokens(_SAMPLED))))
            prompt = rows[-1].tokens + tokens(_OBSERVED)
    return rows
