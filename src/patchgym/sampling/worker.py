"""What the embedded sampler's thread owns: its copy of the model, and an engine with its cache."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patchgym.errors import FaultError, describe
from patchgym.models.families import family_of
from patchgym.models.fused import fuse
from patchgym.models.hardware import return_freed_memory
from patchgym.models.loading import load_text_model
from patchgym.models.locating import locate_model
from patchgym.models.settings import ModelSettings
from patchgym.protocols import Weights
from patchgym.records import SampleRequest
from patchgym.sampling import attention, delta_net
from patchgym.sampling.draw import Draft
from patchgym.sampling.engines import Counters, PlainEngine, TreeEngine
from patchgym.sampling.limits import Limits, limits_for
from patchgym.sampling.settings import EmbeddedSettings

logger = logging.getLogger(__name__)

_BUCKET_BYTES = 128 << 20
_BASE_CACHE_TOKENS = 8192


def flush_denormals() -> None:
    """As the learner does, but for good: the sampler has a thread to itself."""
    torch.set_flush_denormal(True)


class Worker:
    def __init__(self, settings: EmbeddedSettings, model_settings: ModelSettings) -> None:
        self.counters = Counters()
        self._settings, self._model_settings = settings, model_settings
        self._is_base = locate_model(model_settings).adapter is None
        self._base: Worker | None = None
        self._engine: TreeEngine | PlainEngine | None = None
        self.limits: Limits | None = None
        if model_settings.threads:
            torch.set_num_threads(model_settings.threads)  # OpenMP keeps a count for each thread
        model = load_text_model(model_settings)
        if model.device.type == "cuda":
            torch.cuda.set_device(model.device)
        self._vocabulary = model.get_input_embeddings().num_embeddings
        family = family_of(model.config, model_settings.family)
        self.shares_prefixes = family.shares_prefixes
        kinds = self._kinds = family.layer_kinds(model.config)
        self._served = ServedModel(model, pack=self.shares_prefixes)
        return_freed_memory()  # the weights as they were before packing
        if not self.shares_prefixes:
            kind = model.config.model_type
            logger.warning("%s models are sampled a call at a time, which is slow", kind)
            return
        model.set_attn_implementation(attention.IMPLEMENTATION)
        fuse(model)
        for layer, kind in zip(model.base_model.layers, kinds, strict=True):
            if kind == "delta_net":
                delta_net.follow_plans(layer.linear_attn)

    def draft(self, request: SampleRequest) -> Draft:
        """Refuses a call that would fail its whole batch."""
        ids = request.prompt_ids
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise FaultError("sampler", f"a prompt needs ids from 0 to {self._vocabulary - 1}")
        if request.max_tokens < 1 or request.temperature < 0 or not 0 < request.top_p <= 1:
            raise FaultError(
                "sampler", "a call needs max_tokens >= 1, temperature >= 0 and top_p in (0, 1]"
            )
        return Draft(request)

    @torch.inference_mode()
    def step(self, drafts: Sequence[Draft]) -> None:
        """Advance these calls, and drop all others. A failure goes to the calls that it hit."""
        try:
            if not self._is_base and (for_base := [each for each in drafts if each.request.base]):
                self._base = self._base or self._load_base()
                self._base.step(for_base)
                if not (drafts := [each for each in drafts if not each.request.base]):
                    return
            self._engine = self._engine or self._new_engine()
            self._engine.step(drafts)
        except Exception as error:
            for draft in (self._engine and self._engine.running) or drafts:
                draft.error = FaultError("sampler", describe(error))
            logger.debug("the sampler's model failed", exc_info=True)
            self.forget()  # the cache may be half written

    def _load_base(self) -> "Worker":
        """A second copy, since adapters are merged into the first. It only scores short texts."""
        source = locate_model(self._model_settings)
        model = self._model_settings.model_copy(
            update={"name": source.base, "revision": source.revision}
        )
        return Worker(self._settings.model_copy(update={"cache_tokens": _BASE_CACHE_TOKENS}), model)

    def _new_engine(self) -> TreeEngine | PlainEngine:
        """Sized only now, when a learner on the same device has taken its share."""
        model = self._served.model
        self.limits = limits_for(self._settings, model, self._kinds)
        if self.shares_prefixes:
            return TreeEngine(model, self.limits, self.counters, "delta_net" in self._kinds)
        return PlainEngine(model, self.limits, self.counters)

    def forget(self) -> None:
        self._engine = None
        if self._base:
            self._base.forget()

    def rest(self) -> None:
        self.forget()
        if self._base:
            self._base = None
            return_freed_memory()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.forget()
        self._is_base = False
        for bucket in weights.buckets(_BUCKET_BYTES):
            self._served.load(bucket)
            del bucket  # before the next is gathered

    def unload(self) -> None:
        self.rest()
        self._served.unload()
        return_freed_memory()


class PackedLinear(nn.Module):
    """A linear layer in oneDNN's layout, which torch's own would rebuild at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def _can_pack(model: Any) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if model.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return model.dtype == torch.float32


class ServedModel:
    """Laid out for small batches."""

    def __init__(self, model: Any, *, pack: bool) -> None:
        self.model = model
        weights = model.state_dict(keep_vars=True)
        first = {id(weight): name for name, weight in reversed(weights.items())}
        self._names = {name: first[id(weight)] for name, weight in weights.items()}  # tied ones
        self._layouts = {name: (weight.shape, weight.dtype) for name, weight in weights.items()}
        del weights
        self._packed: dict[str, list[PackedLinear]] = defaultdict(list)
        if pack and _can_pack(model):
            for name in [name for name, part in model.named_modules() if type(part) is nn.Linear]:
                model.set_submodule(name, packed := PackedLinear(model.get_submodule(name)))
                self._packed[self._names[f"{name}.weight"]].append(packed)

    def load(self, bucket: dict[str, Tensor]) -> None:
        plain = self.model.state_dict()
        for name, tensor in bucket.items():
            shape, dtype = self._layouts.get(name, (None, None))
            if tensor.shape != shape:
                raise FaultError(
                    "sampler", f"the sampler's model has no {name} of shape {list(tensor.shape)}"
                )
            name = self._names[name]
            if name in plain:
                plain[name].copy_(tensor)
            for layer in self._packed[name]:
                layer.pack(tensor.to("cpu", dtype))

    def unload(self) -> None:
        self.model = None
        self._packed.clear()
