"""The forest's layout, and the attention kernels, against a dense mask."""

import pytest
import torch
from support.plain import dense_attention, random_forest, random_rows

from patchgym.models.attention import block_mask, by_flex_blocks, by_segments
from patchgym.models.cpu_kernels import Fused, Tiled
from patchgym.models.forest import Forest


@pytest.mark.parametrize("seed", range(20))
def test_a_forest_holds_each_prefix_once_and_each_token_sees_exactly_its_own(seed):
    sequences = [row.tokens for row in random_rows(seed, longest=10, words=3)]
    forest, paths = Forest.grow(sequences, [range(len(tokens)) for tokens in sequences])
    assert len(forest) == len({s[: n + 1] for s in sequences for n in range(len(s))})
    for sequence, path in zip(sequences, paths, strict=True):
        assert tuple(forest.tokens[path]) == sequence
        assert list(forest.parents[path]) == [-1, *path[:-1]]
        for depth, token in enumerate(path):
            assert forest.depths[token] == depth
            assert [k for k in range(token + 1) if token < forest.ends[k]] == list(
                path[: depth + 1]
            )


@pytest.mark.parametrize(("seed", "longest"), list(enumerate([3, 20, 60, 130, 300, 700])))
@pytest.mark.parametrize("kernel", [Fused, Tiled])
def test_attention_by_segments_equals_a_dense_mask(seed, longest, kernel, monkeypatch):
    monkeypatch.setattr("patchgym.models.attention.fastest_kernel", lambda key: kernel)
    forest = random_forest(seed, longest)
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(forest), 8, requires_grad=True) for heads in (4, 2, 2)]
    actual, expected = by_segments(*inputs, forest, 0.3), dense_attention(*inputs, forest, 0.3)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(expected)
    slopes = [torch.autograd.grad(out, inputs, grad) for out in (actual, expected)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)
    assert all(block.mask is None or len(block.mask) <= 128 for block in forest.plans["attention"])


def test_tiles_in_bfloat16_are_as_near_the_truth_as_the_fused_kernel(monkeypatch):
    forest = random_forest(0, 300)
    torch.manual_seed(0)
    # Large scores, which rounding to bfloat16 would spoil.
    *inputs, grad = (3 * torch.randn(1, n, len(forest), 16).bfloat16() for n in (4, 2, 2, 4))

    def results(kernel, dtype):
        monkeypatch.setattr("patchgym.models.attention.fastest_kernel", lambda key: kernel)
        forest.plans.clear()
        given = [each.to(dtype).detach().requires_grad_() for each in inputs]
        out = by_segments(*given, forest, 0.3)
        return out, *torch.autograd.grad(out, given, grad.to(dtype))

    true = results(Fused, torch.float32)
    rounded = (results(kernel, torch.bfloat16) for kernel in (Fused, Tiled))
    for exact, fused, tiled in zip(true, *rounded, strict=True):
        assert (tiled - exact).norm() < 2 * (fused - exact).norm()


@pytest.mark.parametrize(("seed", "longest"), list(enumerate([3, 130, 300, 700])))
def test_flex_blocks_are_exactly_those_that_hold_an_ancestor(seed, longest):
    mask = block_mask(random_forest(seed, longest), torch.device("cpu"))
    places = torch.arange(mask.shape[-1])
    count = len(places) // 128
    seen = mask.mask_mod(0, 0, places[:, None], places).view(count, 128, count, 128)
    assert torch.equal(mask.to_dense()[0, 0].bool(), seen.any(dim=(1, 3)))
    for row, whole in enumerate(seen.all(dim=(1, 3))):
        listed = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]
        assert listed.tolist() == whole.nonzero()[:, 0].tolist()


@pytest.mark.full
def test_the_cuda_path_s_forward_pass_compiles_and_is_right_on_the_cpu():
    """Needs a C++ compiler. tests/gpu has the rest: on a CPU, FlexAttention has no backward
    pass, and for a second length torch 2.13 writes C++ that does not compile."""
    forest = random_forest(0, 300)
    inputs = [torch.randn(1, heads, len(forest), 16) for heads in (4, 2, 2)]
    expected = dense_attention(*inputs, forest, 0.3)
    torch.testing.assert_close(by_flex_blocks(*inputs, forest, 0.3), expected)
