"""Packing into trees changes neither the loss nor any gradient."""

import copy
import logging

import pytest
import torch
import transformers
from support.plain import (
    assert_same_tensors,
    gradients,
    make_learner,
    plain_gradients,
    plain_model,
    plain_outputs,
    random_rows,
    stir,
    wavy_terms,
)
from support.tiny_models import FAMILIES, tiny_tokenizer

from patchgym.algorithms.sft import sft_terms
from patchgym.learner.terms import Row


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_one_row_per_call(saved, tmp_path, family, lora):
    learner = stir(make_learner(saved(family), lora=lora, head="both"))
    learner.export(tmp_path)
    model, head = plain_model(tmp_path), copy.deepcopy(learner.policy.value_head)
    for seed, longest in enumerate([5, 40, 150]):
        terms = wavy_terms(random_rows(seed, longest=longest))
        loss, expected = plain_gradients(model, terms, 0.7, head)
        metrics = learner.backward(terms, temperature=0.7)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
        assert metrics["terms"] == len(terms)
        assert_same_tensors(gradients(learner), expected)
        learner.discard()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_the_gradient_ignores_micro_batches_and_recomputation(saved, family):
    terms = wavy_terms(random_rows(3, count=10))
    together = stir(make_learner(saved(family), gradient_checkpointing=False))
    apart = stir(make_learner(saved(family), tokens=1, gradient_checkpointing=True))
    assert together.backward(terms)["tokens"] < apart.backward(terms)["tokens"]
    assert_same_tensors(gradients(apart), gradients(together))


def test_samples_of_2_and_200_tokens_share_one_denominator(saved):
    rows = [Row((1,) * 3, (1, 2)), Row((2, *range(200)), tuple(range(1, 201)))]
    model = plain_model(saved())
    logprobs = torch.cat([plain_outputs(model, row).logprobs for row in rows])
    for tokens in (None, 4):
        metrics = make_learner(saved(), tokens=tokens).backward(sft_terms(rows))
        assert metrics["loss"] == pytest.approx(-logprobs.mean().item(), rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_each_distinct_token_goes_through_the_model_once(saved, family):
    prompt = tuple(range(100)) * 6  # longer than one piece of the delta rule
    rows = [Row((*prompt, first, 7, 8, 9), (600, 601, 602, 603)) for first in range(8)]
    learner, seen = make_learner(saved(family)), []
    embedding = learner.policy.lm.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].numel()))
    metrics = learner.backward(sft_terms(rows))
    assert seen == [600 + 8 * 3] == [metrics["tokens"]]
    assert metrics["tokens_unpacked"] == 8 * 603
    expected = plain_outputs(plain_model(saved(family)), rows[5]).logprobs
    torch.testing.assert_close(learner.score(rows)[5].logprobs, expected, atol=1e-4, rtol=0)


def test_a_row_packed_after_another_in_a_delta_net_is_as_if_alone(saved):
    first, second = Row((1, 2, 3, 4, 5), (4,)), Row((6, 7, 8, 9), (1, 2, 3))
    learner = make_learner(saved("qwen3_5"))
    torch.testing.assert_close(learner.score([first, second])[1], learner.score([second])[0])


def test_entropy_is_the_mean_over_scored_tokens(saved):
    row = Row((5, 6, 7, 8), (2, 3))
    logits = plain_model(saved())(torch.tensor([row.tokens])).logits[0, 1:3] / 0.5
    expected = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    metrics = make_learner(saved()).backward(sft_terms([row, row]), temperature=0.5)
    assert metrics["entropy"] == pytest.approx(expected, rel=1e-5)


def test_any_other_model_is_correct_and_says_that_it_is_slow(tmp_path, caplog):
    config = transformers.GPT2Config(vocab_size=259, n_embd=16, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    tiny_tokenizer().save_pretrained(tmp_path / "gpt2")
    with caplog.at_level(logging.WARNING):
        learner = stir(make_learner(tmp_path / "gpt2"))
    assert "slower" in caplog.text
    learner.export(tmp_path / "adapter")
    learner.export(tmp_path / "merged", merge=True)
    rows = random_rows(0)
    learner.backward(wavy_terms(rows))
    _, expected = plain_gradients(plain_model(tmp_path / "adapter"), wavy_terms(rows))
    assert_same_tensors(gradients(learner), expected)
    merged = plain_outputs(plain_model(tmp_path / "merged"), rows[0])
    torch.testing.assert_close(learner.score(rows)[0].logprobs, merged.logprobs)
