"""The estimate against the peak that torch's allocator reports for a small run."""

import pytest
import transformers
from support.peak import peak_bytes
from support.tiny_models import tiny_model, tiny_settings

from patchgym.algorithms.sft import sft_terms
from patchgym.learner.learner import Learner
from patchgym.learner.memory import estimate_memory
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.learner.terms import Row
from patchgym.models.cpu_kernels import Fused
from patchgym.models.settings import LoraSettings, ModelSettings

SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "vocab_size": 2048}
OWN = {
    "qwen3_moe": {"moe_intermediate_size": 96},
    "qwen3_5": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "lora", "dtype", "recompute"),
    [
        ("llama", True, "float32", False),
        ("llama", False, "bfloat16", True),
        ("qwen3", False, "float32", False),
        ("qwen3", True, "bfloat16", True),
        ("qwen3_moe", False, "float32", False),
        ("qwen3_5", True, "float32", False),
        ("qwen3_5", False, "bfloat16", True),
    ],
)
def test_the_estimate_is_near_a_measured_run(tmp_path, family, lora, dtype, recompute, monkeypatch):
    # Kernels without scratch of their own, whose size would depend on the processor.
    monkeypatch.setattr("patchgym.models.attention.fastest_kernel", lambda key: Fused)
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)
    tiny_model(tmp_path, family, num_hidden_layers=4, **SIZES, **OWN.get(family, {}))
    model = tiny_settings(
        tmp_path, lora=LoraSettings(enabled=lora), dtype=dtype, gradient_checkpointing=recompute
    )
    settings = LearnerSettings(micro_batch_tokens=1024)
    learner = Learner(model, settings, seed=0)

    def run():
        learner.begin(OptimizerSettings(), 1)
        rows = [Row(tuple(range(n, n + 1025)), tuple(range(1, 1025))) for n in range(2)]
        learner.backward(sft_terms(rows))
        learner.apply()

    measured = peak_bytes(run) + sum(weight.nbytes for weight in learner.policy.parameters())
    assert estimate_memory(model, settings, 1024).total == pytest.approx(measured, rel=0.15)


def test_sharding_divides_the_state_and_a_config_is_enough(tmp_path):
    transformers.Qwen3_5Config().save_pretrained(tmp_path)  # its defaults are the 9B's
    model = ModelSettings(name=str(tmp_path), device="cuda", lora=LoraSettings(enabled=False))
    estimate = estimate_memory(model, LearnerSettings(mesh={"replicate": 2}), 32768, 16)
    assert estimate.weights == pytest.approx(4 * 9e9 / 8, rel=0.02)


def test_there_is_no_estimate_without_a_config():
    assert estimate_memory(ModelSettings(name="nobody/nothing"), LearnerSettings(), 1024) is None
