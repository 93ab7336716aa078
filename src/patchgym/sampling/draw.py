"""Turns logits into each call's next token."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from patchgym.errors import FaultError, PatchgymError
from patchgym.records import Finish, SampleRequest
from patchgym.sampling.lookup import PromptLookup

_SCORED_ROWS = 256  # of logits at a time


class Draft:
    """A call while it is being sampled."""

    def __init__(self, request: SampleRequest) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.error: PatchgymError | None = None
        self._random = random.Random(request.seed)
        self._quantiles: list[float] = []  # one for each position, whatever the batch
        self._lookup: PromptLookup | None = None

    @property
    def finish(self) -> Finish | None:
        if self.request.scored:
            return "stop" if self.tokens else None
        if self.tokens and self.tokens[-1] in self.request.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.request.max_tokens else None

    @property
    def is_over(self) -> bool:
        return bool(self.error or self.finish)

    def quantiles(self, count: int) -> list[float]:
        """Of the next positions."""
        while len(self._quantiles) < len(self.tokens) + count:
            self._quantiles.append(self._random.random())
        return self._quantiles[len(self.tokens) :][:count]

    def guess(self, most: int, batch: int) -> tuple[int, ...]:
        self._lookup = self._lookup or PromptLookup(self.request.prompt_ids)
        left = self.request.max_tokens - len(self.tokens) - 1
        return self._lookup.guess(self.tokens, min(most, left), batch)

    def extend(self, drawn: Sequence[tuple[int, float]], guess: Sequence[int]) -> None:
        for (token, logprob), guessed in zip(drawn, [*guess, None], strict=True):
            if not math.isfinite(logprob):
                self.error = FaultError("sampler", "the model's logits are not finite")
                return
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token != guessed or self.finish:
                return


def draw(
    drafts: Sequence[Draft], rows: Sequence[int], logits: Tensor, guesses: Sequence[Sequence[int]]
) -> None:
    """Add a token to each draft, from its row of `logits` [rows, vocabulary].

    The rows after it follow its guessed tokens, and give more for as long as those were right.
    A token depends on its position's quantile alone, so guesses change no sample.
    """
    alike: dict[tuple[float, float], list[tuple[Draft, int, Sequence[int]]]] = defaultdict(list)
    for member in zip(drafts, rows, guesses, strict=True):
        alike[member[0].request.temperature, member[0].request.top_p].append(member)
    for (temperature, top_p), members in alike.items():
        wanted = [row + ahead for _, row, guess in members for ahead in range(1 + len(guess))]
        used, own = torch.tensor(wanted).unique(return_inverse=True)
        scores = (logits if len(used) == len(logits) else logits[used]).float()
        if temperature not in (0, 1):
            scores = scores / temperature
        if temperature and top_p < 1:
            scores = _nucleus(scores, top_p)
        logprobs, own = scores.log_softmax(-1), own.to(logits.device)
        if temperature:
            quantiles = [q for draft, _, guess in members for q in draft.quantiles(1 + len(guess))]
            tokens = _invert(logprobs, own, quantiles)
        else:
            tokens = logprobs.argmax(-1)[own]
        chosen = zip(tokens.tolist(), logprobs[own, tokens].tolist(), strict=True)
        for draft, _, guess in members:
            draft.extend(list(islice(chosen, 1 + len(guess))), guess)


def score(
    drafts: Sequence[Draft], slots: Sequence[Sequence[int]], hidden: Tensor, head: Any
) -> None:
    """`slots` are the rows of `hidden` that each draft's scored tokens follow."""
    given = [draft.request.prompt_ids[-draft.request.scored :] for draft in drafts]
    targets = torch.tensor([token for tokens in given for token in tokens], device=hidden.device)
    every = torch.tensor([slot for each in slots for slot in each], device=hidden.device)
    used, rows = every.unique(return_inverse=True)  # replies share most of their tokens
    logprobs = torch.empty(len(targets), device=hidden.device)
    for start in range(0, len(used), _SCORED_ROWS):
        chunk = head(hidden[used[start : start + _SCORED_ROWS]]).float().log_softmax(-1)
        inside = (rows >= start) & (rows < start + _SCORED_ROWS)
        logprobs[inside] = chunk[rows[inside] - start, targets[inside]]
    values = iter(logprobs.tolist())
    for draft, tokens in zip(drafts, given, strict=True):
        draft.tokens, draft.logprobs = list(tokens), [next(values) for _ in tokens]


def _nucleus(scores: Tensor, top_p: float) -> Tensor:
    """Keep the fewest likeliest tokens that hold `top_p` of the probability."""
    ranked, order = scores.softmax(-1).sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= top_p
    return scores.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)


def _invert(logprobs: Tensor, rows: Tensor, quantiles: list[float]) -> Tensor:
    """The token at each quantile of its row's distribution."""
    mass = logprobs.exp().cumsum(-1, dtype=torch.float64)  # [rows, vocabulary]
    # Searching for every quantile in every row is cheaper than a copy of a row for each draft.
    targets = mass[:, -1:] * mass.new_tensor(quantiles)
    found = torch.searchsorted(mass, targets, right=True)  # [rows, drafts]
    return found.gather(0, rows[None])[0].clamp(max=mass.shape[1] - 1)
