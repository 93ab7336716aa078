"""Updates, precision, heads, the reference policy and checkpoints, in one process."""

import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from support.plain import (
    assert_same_tensors,
    gradients,
    make_learner,
    plain_gradients,
    plain_model,
    random_rows,
    stir,
    wavy_terms,
)

from patchgym.algorithms.sft import sft_terms
from patchgym.errors import InputError, PatchgymError
from patchgym.learner.settings import OptimizerSettings
from patchgym.learner.terms import Row
from patchgym.models.settings import LoraSettings

ROWS = random_rows(0, longest=12)


@dataclass(frozen=True)
class Scaled:
    rows: tuple
    factor: float

    def loss(self, outputs):
        return outputs[0].logprobs.mean() * self.factor, {}


def train(learner, steps=1):
    return [learner.backward(wavy_terms(ROWS)) | learner.apply() for _ in range(steps)]


def logprobs(learner, **options):
    return torch.cat([outputs.logprobs for outputs in learner.score(ROWS, **options)])


def test_updates_equal_torch_s_adamw_with_clipping(saved):
    learner, model = make_learner(saved(), lora=False), plain_model(saved())
    options = {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.5}
    learner.begin(OptimizerSettings(learning_rate=0.01, max_grad_norm=0.1, **options), 2)
    groups = [
        {"params": [w for w in model.parameters() if w.ndim > 1]},
        {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, lr=0.01, **options)
    for metrics in train(learner, 2):
        plain_gradients(model, wavy_terms(ROWS))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4) and norm > 0.1
        adam.step()
    assert_same_tensors(dict(learner.policy.lm.named_parameters()), dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25, 0.25]),
    ],
)
def test_schedules(saved, schedule, expected):
    learner = make_learner(saved())
    learner.begin(OptimizerSettings(learning_rate=0.01, warmup_steps=2, schedule=schedule), 5)
    assert [100 * step["learning_rate"] for step in train(learner, 6)] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(saved, dtype):
    learner = make_learner(saved(), dtype=dtype)
    before = learner.digest()
    learner.backward([Scaled((ROWS[0],), math.nan)])
    with pytest.raises(PatchgymError, match="not finite"):
        learner.apply()
    assert learner.digest() == before


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_bfloat16_follows_float32_and_keeps_small_updates(saved, family, lora):
    exact = stir(make_learner(saved(family), lora=lora, head="both"))
    rounded = make_learner(
        saved(family), lora=lora, head="both", dtype="bfloat16", gradient_checkpointing=True
    )
    stir(rounded).begin(OptimizerSettings(learning_rate=1e-7), 1)
    flat = []
    for learner in (exact, rounded):
        learner.backward(wavy_terms(random_rows(1, longest=100)))
        flat.append(torch.cat([gradient.flatten() for gradient in gradients(learner).values()]))
    assert flat[1].dtype == torch.float32
    assert 0 < (flat[1] - flat[0]).norm() < 0.15 * flat[0].norm()
    before = rounded.digest()
    rounded.apply()
    assert rounded.digest() != before


@pytest.mark.parametrize("factor", [1e-7, 1e3], ids=["underflow", "overflow"])
def test_float16_scales_the_loss_and_never_drops_a_batch(saved, factor):
    norms = []
    for dtype in ("float32", "float16"):
        learner = stir(make_learner(saved(), dtype=dtype))
        learner.backward([Scaled((ROWS[0],), factor)])
        norms.append(learner.apply()["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


def test_lora_starts_from_the_seed_alone(saved):
    first = make_learner(saved(), seed=1).digest()
    torch.rand(3)
    assert make_learner(saved(), seed=1).digest() == first != make_learner(saved(), seed=2).digest()


def test_dropout_acts_only_where_asked_and_never_on_scores(saved):
    learner = stir(make_learner(saved(), lora=LoraSettings(dropout=0.5)))
    plain, scores = learner.backward(sft_terms(ROWS))["loss"], logprobs(learner)
    assert plain == pytest.approx(-scores.mean().item())
    learner.begin(OptimizerSettings(), 1, dropout=True)
    assert learner.backward(sft_terms(ROWS))["loss"] != pytest.approx(plain)
    assert torch.equal(logprobs(learner), scores)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_the_reference_is_the_policy_as_it_was_frozen(saved, lora):
    learner = make_learner(saved(), lora=lora)
    train(learner)
    learner.freeze_reference()
    frozen = logprobs(learner)
    train(learner)
    digest = learner.digest()
    assert torch.equal(logprobs(learner, reference=True), frozen)
    assert not torch.equal(logprobs(learner), frozen)
    assert learner.digest() == digest


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_a_scalar_head_scores_whole_rows_and_survives_export(saved, tmp_path, lora):
    learner = stir(make_learner(saved("qwen3"), lora=lora, head="scalar"))
    train(learner)
    learner.export(tmp_path)
    rows = [Row.whole((1, 2, 3)), Row.whole((1, 2, 4)), Row((1, 2, 3), ())]
    values = torch.cat([outputs.values for outputs in learner.score(rows)])
    again = make_learner(tmp_path, lora=lora, head="scalar").score(rows)
    assert torch.equal(torch.cat([outputs.values for outputs in again]), values)
    assert len(values.unique()) == 2


def test_rows_that_cannot_be_scored_are_refused(saved):
    learner = make_learner(saved())
    for row in (Row((1, 2), (0,)), Row.whole((1, 2))):
        with pytest.raises(ValueError, match="positions 1 to 1"):
            learner.score([row])
    with pytest.raises(InputError, match="tokenizer"):
        learner.score([Row((1, 259), (1,))])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_save_load_and_continue_is_bit_for_bit(saved, tmp_path, dtype):
    options = {"lora": LoraSettings(dropout=0.2), "head": "both", "dtype": dtype}
    learner = make_learner(saved(), **options)
    schedule = OptimizerSettings(learning_rate=0.01, schedule="cosine")
    learner.begin(schedule, 5, dropout=True)
    train(learner)
    learner.freeze_reference()
    train(learner)
    learner.save(tmp_path)
    resumed = make_learner(saved(), gradient_checkpointing=True, **options)
    resumed.load(tmp_path)
    assert train(resumed, 2) == train(learner, 2)
    assert resumed.digest() == learner.digest()
    assert torch.equal(logprobs(resumed, reference=True), logprobs(learner, reference=True))


@pytest.mark.parametrize("name", ["learner.json", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("harm", ["missing", "cut"])
def test_a_damaged_checkpoint_is_a_plain_error(saved, tmp_path, name, harm):
    learner = make_learner(saved())
    learner.save(tmp_path)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if harm == "cut":
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="is damaged"):
        learner.load(tmp_path)


def test_one_changed_bit_in_the_optimiser_s_state_is_found(saved, tmp_path):
    learner = stir(make_learner(saved()))
    train(learner)
    learner.save(tmp_path)
    moment = next(iter(learner._crew.worker.optimizer.moments().values())).numpy().tobytes()
    data = bytearray((tmp_path / "__0_0.distcp").read_bytes())
    data[data.index(moment)] ^= 1
    (tmp_path / "__0_0.distcp").write_bytes(data)
    with pytest.raises(InputError, match="is damaged"):
        learner.load(tmp_path)


def test_a_checkpoint_s_index_cannot_run_code(saved, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    learner = make_learner(saved())
    learner.save(tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(InputError, match="not allowed"):
        learner.load(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_a_checkpoint_of_another_adapter_is_refused(saved, tmp_path):
    make_learner(saved(), lora=LoraSettings(rank=2)).save(tmp_path)
    with pytest.raises(InputError, match="other weights"):
        make_learner(saved()).load(tmp_path)
