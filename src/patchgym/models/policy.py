"""The model that is trained: a transformers model with tree mixers, and its heads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from patchgym.models.attention import tree_attention
from patchgym.models.delta_net import tree_delta_net
from patchgym.models.families import Family
from patchgym.models.forest import Forest
from patchgym.models.fused import fuse
from patchgym.models.linear import Linear
from patchgym.models.logprobs import token_entropy, token_logprobs
from patchgym.models.lora import Adapter, linear_layers

Head = Literal["tokens", "scalar", "both"]

AttentionInterface.register("patchgym_tree", tree_attention)


class Scores(NamedTuple):
    """One number for each pick, in float32. Zeros from a head that the policy does not have."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


class Policy(nn.Module):
    """One call is one micro-batch, so that FSDP2 gathers each layer once on every rank."""

    def __init__(self, lm: Any, family: Family, adapter: Adapter | None, head: Head) -> None:
        super().__init__()
        self.lm, self.family, self.adapter, self.head = lm, family, adapter, head
        kinds = lm._no_split_modules or ()
        self.layers = [module for module in lm.modules() if type(module).__name__ in kinds]
        self.recomputed = 0
        """How many of the layers keep only their input for the backward pass."""
        self.adapted: dict[str, Linear] = {}
        self._read: Tensor | None = None  # the tokens whose outputs this micro-batch needs

        for name, original in linear_layers(lm).items():
            layer = Linear(original)
            if adapter and name in adapter.layers:
                layer.adapt(adapter.rank, adapter.alpha / adapter.rank)
                self.adapted[name] = layer
            if family.shares_prefixes or name in self.adapted:
                lm.set_submodule(name, layer)
        if adapter is None:
            lm.requires_grad_(True)
        unembedding = lm.get_output_embeddings().weight
        if head == "scalar" and unembedding is not lm.get_input_embeddings().weight:
            unembedding.requires_grad_(False)
        self.value_head: nn.Linear | None = None
        if head != "tokens":
            self.value_head = nn.Linear(unembedding.shape[1], 1, device="meta")
            self.value_head.to_empty(device=unembedding.device)

        if family.shares_prefixes:
            self._mix_by_tree()
        for index, block in enumerate(self.layers):
            block.forward = partial(self._run_layer, index, block.forward)

    def forward(
        self,
        forest: Forest,
        sources: Tensor,
        targets: Tensor,
        temperature: float,
        entropy_gradient: bool = False,
    ) -> Scores:
        """Score each target as the token that follows the forest's token `sources[i]`."""
        logprobs = entropy = values = torch.zeros(len(sources), device=sources.device)
        if self.family.shares_prefixes:
            hidden = self._through_trees(forest, sources)
            if self.head != "scalar":
                weight = self.lm.get_output_embeddings().weight
                logprobs, entropy = token_logprobs(hidden, weight, targets, temperature)
                if entropy_gradient:
                    entropy = token_entropy(hidden, weight, temperature)
        else:
            hidden, logits = self._through_rows(forest, sources)
            if self.head != "scalar":
                every = (logits.float() / temperature).log_softmax(-1)
                logprobs = every[torch.arange(len(targets)), targets]
                every = every if entropy_gradient else every.detach()
                entropy = -(every.exp() * every).sum(-1)
        if head := self.value_head:
            values = F.linear(hidden.float(), head.weight.float(), head.bias.float()).sum(1)
        return Scores(logprobs, entropy, values)

    def trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Stand rounded copies in for the float32 weights, which still collect the gradients.
        This is what FSDP2's mixed precision does for a sharded policy."""
        copies = {weight: weight.to(dtype) for weight in self.trained().values()}
        tables: list[Any] = [module._parameters for module in self.modules()]
        places = [(table, n, w) for table in tables for n, w in table.items() if w in copies]
        for table, name, weight in places:
            table[name] = copies[weight]
        try:
            yield
        finally:
            for table, name, weight in places:
                table[name] = weight

    def _mix_by_tree(self) -> None:
        self.lm.set_attn_implementation("patchgym_tree")
        for layer, kind in zip(self.layers, self.family.layer_kinds(self.lm.config), strict=True):
            if kind == "delta_net":
                layer.linear_attn.forward = partial(tree_delta_net, layer.linear_attn)
        if self.adapter:
            fuse(self.lm)
        last = self.layers[-1].mlp
        last.forward = partial(self._only_where_read, last.forward)

    def _only_where_read(self, mlp: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """No later layer looks at the other tokens."""
        assert self._read is not None
        out = mlp(hidden.index_select(1, self._read))
        return torch.zeros_like(hidden).index_copy(1, self._read, out)

    def _run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self.recomputed and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)

    def _through_trees(self, forest: Forest, sources: Tensor) -> Tensor:
        self._read = sources.unique()
        out = self.lm.base_model(
            input_ids=torch.as_tensor(forest.tokens, device=sources.device)[None],
            position_ids=torch.as_tensor(forest.depths, device=sources.device)[None],
            use_cache=False,
            forest=forest,
        )
        return out.last_hidden_state[0].index_select(0, sources)

    def _through_rows(self, forest: Forest, sources: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own forward, on a forest without branches, as rows padded on the right."""
        depths = torch.as_tensor(forest.depths, device=sources.device)
        rows = (depths == 0).cumsum(0) - 1
        tokens = depths.new_zeros(int(rows[-1]) + 1, int(depths.max()) + 1)
        tokens[rows, depths] = torch.as_tensor(forest.tokens, device=sources.device)
        picked = []

        def pick(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            picked.append(inputs[0][rows[sources], depths[sources]])
            return picked[0][None]

        with self.lm.get_output_embeddings().register_forward_pre_hook(pick):
            logits = self.lm(input_ids=tokens, use_cache=False).logits[0]
        return picked[0], logits
