"""Log-probs of chosen tokens, through a vocabulary projection whose logits are never kept."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from patchgym.models.linear import project

CHUNK_ROWS = 256  # of logits at a time: 254 MB in float32 for a vocabulary of 248k
_CPU_CHUNK_LOGITS = 1 << 24  # the CPU's heap fragments, and comes to hold about six chunks


def chunk_rows(vocabulary: int, on_cpu: bool) -> int:
    return min(CHUNK_ROWS, max(1, _CPU_CHUNK_LOGITS // vocabulary)) if on_cpu else CHUNK_ROWS


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy there, which has no gradient.

    `hidden` is [picks, width], `weight` [vocabulary, width] and `targets` [picks].
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    return _TokenLogprobs.apply(hidden, weight, targets, temperature)


def token_entropy(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """The same entropy with a gradient, for which each chunk is computed again."""

    def entropy(rows: Tensor) -> Tensor:
        every = ((rows @ weight.T).float() / temperature).log_softmax(1)
        return -(every.exp() * every).sum(1)

    chunks = hidden.split(chunk_rows(len(weight), weight.is_cpu))
    return torch.cat([checkpoint(entropy, rows, use_reentrant=False) for rows in chunks])


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = project(hidden, weight).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy, totals = (hidden.new_empty(len(hidden)).float() for _ in range(3))
        # Under a frozen head, a log-prob's gradient is known now, and nothing need be recomputed.
        ctx.frozen = ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        gradients = torch.empty_like(hidden) if ctx.frozen else None
        step = chunk_rows(len(weight), weight.is_cpu)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            chosen = targets[rows, None]
            logits = _logits(hidden[rows], weight, temperature)
            raw = logits.gather(1, chosen)[:, 0]
            every = torch.log_softmax(logits, dim=1, out=logits)
            logprobs[rows] = every.gather(1, chosen)[:, 0]
            totals[rows] = raw - logprobs[rows]
            probs = every.exp()
            entropy[rows] = -every.mul_(probs).sum(1)
            if gradients is not None:
                probs.scatter_(1, chosen, logprobs[rows, None].expm1())
                gradients[rows] = project(probs.to(weight.dtype), weight.T)
            del logits, every, probs  # before the next chunk is allocated
        ctx.save_for_backward(*([gradients] if ctx.frozen else [hidden, weight, targets, totals]))
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad[:, None] / -ctx.temperature
        if ctx.frozen:
            (gradients,) = ctx.saved_tensors
            return (gradients * scale).to(gradients.dtype), None, None, None
        hidden, weight, targets, totals = ctx.saved_tensors
        d_hidden, d_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        # By slices of the vocabulary, so that each row of the large gradient is written once.
        step = max(1, chunk_rows(len(weight), weight.is_cpu) * len(weight) // max(1, len(hidden)))
        for start in range(0, len(weight), step):
            words = weight[start : start + step]
            probs = _logits(hidden, words, ctx.temperature).sub_(totals[:, None]).exp_()
            places = targets[:, None] - start
            clamped = places.clamp(0, len(words) - 1)
            probs.scatter_add_(1, clamped, -(places == clamped).float())
            d_logits = probs.mul_(scale).to(weight.dtype)
            d_hidden += project(d_logits, words.T)
            torch.mm(d_logits.T, hidden, out=d_weight[start : start + step])
            del probs, d_logits
        return d_hidden.to(hidden.dtype), d_weight, None, None
