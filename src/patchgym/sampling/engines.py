"""The loops that advance all running calls. They are synchronous, and know nothing of versions."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchgym.errors import InputError
from patchgym.sampling.attention import AttentionPlan, KeyValueCache
from patchgym.sampling.delta_net import DeltaNetPlan, StateCache, rewind_to_states
from patchgym.sampling.draw import Draft, draw, score
from patchgym.sampling.limits import Limits
from patchgym.sampling.radix import Node, RadixTree, Span


@dataclass
class Counters:
    requested: int = 0
    """Tokens that would go through the model if every call ran alone."""
    computed: int = 0
    """Tokens that did, less wrong guesses."""


class TreeEngine:
    """Every call is a path in one radix tree, and each node is computed once."""

    def __init__(self, model: Any, limits: Limits, counters: Counters, recurrent: bool) -> None:
        self._model, self._limits, self._counters = model, limits, counters
        self._tree = RadixTree(limits.cache_tokens)
        self._keys = KeyValueCache(model, limits.cache_tokens)
        self._states = StateCache(model, limits.max_calls) if recurrent else None
        # With each token's last hidden state, a call may start at any cached position.
        shape = limits.cache_tokens, model.config.hidden_size
        self._hidden = torch.empty(shape, device=model.device, dtype=model.dtype)
        self._clock = 0
        self.running: dict[Draft, Node] = {}

    def step(self, drafts: Sequence[Draft]) -> None:
        """Compute a chunk of what is pending. Once nothing is, draw a token for every call."""
        self.running = {draft: self.running[draft] for draft in drafts if draft in self.running}
        self._admit([draft for draft in drafts if draft not in self.running])
        pending = self._pending()
        guesses = self._guess(pending)
        if pending:
            self._compute(self._chunk(pending))
        if not any(node.pending for node in pending):
            self._score()
            if self.running:
                self._draw(guesses)

    def _admit(self, waiting: Sequence[Draft]) -> None:
        """In order, while the cache has room for all that the running calls may come to need."""
        if not waiting or len(self.running) >= self._limits.max_calls:
            return
        held = {node for tip in self.running.values() for node in tip.path()}
        room = self._limits.cache_tokens - sum(len(node.tokens) for node in held)
        room -= sum(draft.request.max_tokens - len(draft.tokens) for draft in self.running)
        for draft in waiting[: self._limits.max_calls - len(self.running)]:
            prompt, max_tokens = draft.request.prompt_ids, draft.request.max_tokens
            if len(prompt) + max_tokens > self._limits.cache_tokens:
                draft.error = InputError(
                    f"a call of {len(prompt)} + {max_tokens} tokens does not fit the sampler's "
                    f"cache of {self._limits.cache_tokens}; raise sampler.cache_tokens"
                )
                continue
            tip = self._tree.insert(self._tree.root, prompt)
            # Insertion may have split a held node, whose upper part is then held through it.
            path = tip.path()
            new = [node for node in path if not held.intersection([node, *node.children.values()])]
            room -= sum(len(node.tokens) for node in new) + max_tokens
            if room < 0:
                return
            held.update(path)
            self.running[draft] = tip
            self._counters.requested += len(prompt)

    def _pending(self) -> list[Node]:
        """The nodes to compute, each after its parent."""
        self._clock += 1
        paths = [tip.path() for tip in dict.fromkeys(self.running.values())]
        if self._states:
            for path in paths:
                rewind_to_states(path)
        nodes = dict.fromkeys(node for path in paths for node in path)
        for node in nodes:
            node.used = self._clock
        return [node for node in nodes if node.pending]

    def _guess(self, pending: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
        """Speculative decoding: lengthen the tips that one call has to itself, until `_draw`."""
        room = self._limits.chunk_tokens - sum(node.pending for node in pending)
        if self._states or len(pending) > self._limits.max_calls:  # a state cannot be taken back
            return {}
        guesses, sharers = {}, Counter(self.running.values())
        for draft, tip in self.running.items():
            if draft.tokens and tip.pending and sharers[tip] == 1 and not tip.children:
                most = min(room, self._limits.speculative_tokens)
                if guess := draft.guess(most, len(self.running)):
                    guesses[tip], room = guess, room - len(guess)
                    tip.tokens += guess
        return guesses

    def _chunk(self, pending: Sequence[Node]) -> list[Span]:
        """In depth-first order, which attention relies on."""
        counts, room = {}, self._limits.chunk_tokens
        for node in pending[: self._limits.max_calls]:
            if count := min(node.pending, room):
                counts[node], room = count, room - count
        spans, offset = [], 0
        for node in sorted(counts, key=lambda node: [above.tokens[0] for above in node.path()]):
            spans.append(Span(node, node.done, node.done + counts[node], offset))
            offset += counts[node]
        return spans

    def _compute(self, spans: Sequence[Span]) -> None:
        headroom = max(draft.request.max_tokens for draft in self.running) - 1
        self._tree.allocate(spans, set(self.running.values()), headroom)
        tokens = [token for span in spans for token in span.node.tokens[span.first : span.last]]
        positions = [span.node.start + i for span in spans for i in range(span.first, span.last)]
        attention = AttentionPlan(spans, self._keys)
        output = self._model.base_model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            position_ids=torch.tensor([positions], device=self._model.device),
            use_cache=False,
            attention_plan=attention,
            delta_net_plan=self._states and DeltaNetPlan(spans, self._states),
        )
        self._hidden.index_copy_(0, attention.slots, output.last_hidden_state[0])
        self._counters.computed += len(tokens)
        for span in spans:
            span.node.done = span.last

    def _score(self) -> None:
        if drafts := [draft for draft in self.running if draft.request.scored]:
            slots = []
            for draft in drafts:
                path = np.concatenate([node.slots for node in self.running.pop(draft).path()])
                end = len(draft.request.prompt_ids) - 1
                slots.append(path[end - draft.request.scored : end].tolist())
            score(drafts, slots, self._hidden, self._model.lm_head)

    def _draw(self, guesses: dict[Node, tuple[int, ...]]) -> None:
        rows, slots = {}, list[int]()
        for tip in dict.fromkeys(self.running.values()):
            rows[tip] = len(slots)
            slots += tip.slots[-1 - len(guesses.get(tip, ())) :].tolist()
        logits = self._model.lm_head(self._hidden[slots])
        before = {draft: len(draft.tokens) for draft, tip in self.running.items() if tip in guesses}
        tips = self.running.values()
        draw(
            list(self.running), [rows[t] for t in tips], logits, [guesses.get(t, ()) for t in tips]
        )
        for draft, length in before.items():
            tip, right = self.running[draft], max(0, len(draft.tokens) - length - 1)
            self._tree.shorten(tip, len(tip.tokens) - len(guesses[tip]) + right)
            self._counters.requested += right
            self._counters.computed -= len(guesses[tip]) - right
        going = {draft: tip for draft, tip in self.running.items() if not draft.is_over}
        self._counters.requested += len(going)
        branches: dict[tuple[Node, int], list[Draft]] = defaultdict(list)
        for draft, tip in going.items():
            branches[tip, draft.tokens[-1]].append(draft)
        forks = Counter(tip for tip, _ in branches)
        for (tip, token), drafts in list(branches.items()):
            # A prompt's end stays a node's end, as later calls are likely to branch there.
            if forks[tip] == 1 and not tip.children and all(len(d.tokens) > 1 for d in drafts):
                tip.tokens += (token,)
                del branches[tip, token]
        for (tip, token), drafts in branches.items():  # last, as they may step onto a grown node
            going |= dict.fromkeys(drafts, self._tree.insert(tip, (token,)))
        self.running = going


class PlainEngine:
    """For any causal model: each call runs alone, on the model's own cache.

    Only calls that start together with the same prompt share its computation.
    """

    def __init__(self, model: Any, limits: Limits, counters: Counters) -> None:
        self._model, self._limits, self._counters = model, limits, counters
        self.running: dict[Draft, Any] = {}
        takes = inspect.signature(model.forward).parameters.keys()
        self._keyword = min(takes & {"cache", "cache_params", "past_key_values"}, default="cache")

    def step(self, drafts: Sequence[Draft]) -> None:
        caches, self.running = self.running, dict.fromkeys(self._admitted(drafts))
        prompts: dict[tuple[int, ...], tuple[torch.Tensor, Any]] = {}
        for draft in self.running:
            prompt = draft.request.prompt_ids
            if draft in caches:
                logits, cache = self._extend(caches[draft], (*prompt, *draft.tokens), 1)
            else:
                prompts[prompt] = prompts.get(prompt) or self._extend(None, prompt, len(prompt))
                logits, cache = copy.deepcopy(prompts[prompt])
            self._counters.requested += 1 if draft in caches else len(prompt)
            self.running[draft] = cache
            draw([draft], [0], logits, [()])

    def _admitted(self, drafts: Sequence[Draft]) -> list[Draft]:
        admitted: list[Draft] = []
        room = self._limits.cache_tokens
        for draft in drafts[: self._limits.max_calls]:
            room -= len(draft.request.prompt_ids) + draft.request.max_tokens
            if room < 0 and admitted:
                break
            admitted.append(draft)
        return admitted

    def _extend(self, cache: Any, tokens: Sequence[int], new: int) -> tuple[torch.Tensor, Any]:
        ids = torch.tensor([tokens if cache is None else tokens[-new:]], device=self._model.device)
        output = self._model(ids, **{self._keyword: cache}, use_cache=True, logits_to_keep=1)
        self._counters.computed += ids.shape[1]
        return output.logits[:, -1], output.get(self._keyword)
