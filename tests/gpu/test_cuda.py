"""The checks that need CUDA. Each also runs on the CPU, smaller, so that its own code is tested.

They need torch, transformers and pytest, with this checkout's src/ and tests/ on the path.
"""

import pytest
import torch
from support.controlled import controlled_step, rewarded_probability
from support.peak import peak_bytes
from support.plain import (
    assert_same_tensors,
    dense_attention,
    gradients,
    make_learner,
    plain_gradients,
    plain_model,
    random_forest,
    random_rows,
    wavy_terms,
)
from support.ranked import exercise, exercise_all, launch, model_of
from support.tiny_models import tiny_model

from patchgym.algorithms.sft import sft_terms
from patchgym.learner.learner import Learner
from patchgym.learner.memory import estimate_memory
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.terms import Row
from patchgym.models.attention import tree_attention

FAMILIES = ["llama", "qwen3", "qwen3_moe", "qwen3_5"]
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=[pytest.mark.gpu, NO_CUDA]),
        pytest.param("cpu", marks=pytest.mark.full),
    ]
)
def device(request):
    torch.compiler.reset()  # these tests compile more variants of the kernel than any one run
    return request.param


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 4e-2)])
def test_the_tree_attention_kernel_equals_a_dense_mask(device, dtype, tolerance, width):
    torch.manual_seed(0)
    for seed, longest in enumerate([10, 300, 700]):
        forest = random_forest(seed, longest)
        exact = [torch.randn(1, heads, len(forest), width, device=device) for heads in (4, 2, 2)]
        given = [each.to(dtype).clone().requires_grad_() for each in exact]
        exact = [each.detach().float().requires_grad_() for each in given]
        expected = dense_attention(*exact, forest, width**-0.5)
        actual = tree_attention(None, *given, None, forest=forest, scaling=width**-0.5)[0]
        actual, grad = actual.transpose(1, 2), torch.randn_like(expected)
        found = [actual, *torch.autograd.grad(actual, given, grad.to(dtype))]
        wanted = [expected, *torch.autograd.grad(expected, exact, grad)]
        assert_same_tensors(dict(enumerate(found)), dict(enumerate(wanted)), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.15)])
@pytest.mark.parametrize("family", FAMILIES)
def test_tree_gradients_equal_per_row_gradients(tmp_path, device, family, dtype, tolerance):
    tiny_model(tmp_path, family)
    terms = wavy_terms(random_rows(1, longest=150))
    learner = make_learner(tmp_path, lora=False, device=device, dtype=dtype)
    learner.backward(terms)
    found, (_, wanted) = gradients(learner), plain_gradients(plain_model(tmp_path), terms)
    error = torch.cat([(found[name].cpu() - wanted[name]).flatten() for name in wanted])
    assert error.norm() < tolerance * torch.cat([w.flatten() for w in wanted.values()]).norm()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rewarded_behaviour_rises_in_half_precision(tmp_path, device, family, dtype):
    learner = make_learner(tiny_model(tmp_path / "model", family), device=device, dtype=dtype)
    before = rewarded_probability(learner)
    assert all(controlled_step(learner, step)["logprob_gap"] < 0.1 for step in range(10))
    assert rewarded_probability(learner) > before + 0.03
    learner.save(tmp_path / "checkpoint")
    resumed = make_learner(tmp_path / "model", device=device, dtype=dtype)
    resumed.load(tmp_path / "checkpoint")
    assert resumed.digest() == learner.digest()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_32k_tree_with_a_248k_vocabulary_needs_neither_mask_nor_logits(tmp_path, device, family):
    quarter = 8192 if device == "cuda" else 256
    tiny_model(tmp_path, family, vocab_size=248_320, head_dim=64)
    learner = make_learner(
        tmp_path, device=device, dtype="bfloat16", tokens=4 * quarter, gradient_checkpointing=True
    )
    rows = [
        Row((0,) * quarter + (branch,) * quarter, tuple(range(1, 2 * quarter)))
        for branch in (1, 2, 3)
    ]
    metrics = learner.backward(sft_terms(rows))  # compiling takes memory of its own
    assert metrics["tokens"] == 4 * quarter - 3
    peak = peak_bytes(lambda: learner.backward(sft_terms(rows)), device)
    assert peak < 1e9  # at 32k tokens, a mask is 1.1 GB and the logits are 33 GB
    estimate = estimate_memory(learner.model, learner.settings, 2 * quarter)
    assert estimate.activations == pytest.approx(peak, rel=0.35)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_two_devices_give_the_update_of_one(tmp_path, lora):
    model = model_of(tiny_model(tmp_path / "model", "qwen3_5"), lora, device="cuda")
    one = exercise(Learner(model, LearnerSettings(), seed=0, head="both"), tmp_path / "one")
    reports, statuses = launch(tmp_path / "job", 2, exercise_all, [(model, tmp_path / "two")], 1)
    assert statuses == [0, 0], reports
    assert_same_tensors(reports[0]["weights"], one["weights"], 1e-2)
