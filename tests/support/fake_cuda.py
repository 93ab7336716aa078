"""A stand-in for one CUDA device, so that the CUDA branches run where there is none.

Unlike torch's own fake tensors, these have values: each says that it is on `cuda:0`, and computes
on the CPU. (To torch's core it is a meta tensor, as a build without CUDA has no autograd for
CUDA tensors.) As a real device does, it refuses to mix its tensors with the host's, and it notes
each time that the host would have to wait. It runs no CUDA kernel.

It changes torch for good, so use it in a process of its own.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo
from torch.nn.attention.flex_attention import create_mask
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from patchgym.models import attention, loading

aten = torch.ops.aten
MEMORY_BYTES = 1 << 28
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SIZE_DEPENDS_ON_VALUES = (aten.nonzero, aten.masked_select, aten._unique2, aten.bincount)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = torch.device("cuda:0"), True, False

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="meta", **layout
        )
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return Device.current.__torch_dispatch__(operation, types, arguments, options)

    def tolist(self):
        return self.detach().cpu().tolist()


class CudaAsMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        def renamed(x):
            return "meta" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

        if function is torch.device:
            return function(*arguments)
        options = {name: renamed(value) for name, value in (options or {}).items()}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == "meta":
            return function(*arguments, **options | {"device": None}).to("meta")  # with its values
        if function is torch.Tensor.new_tensor:
            return torch.tensor(arguments[1], dtype=arguments[0].dtype).to(
                renamed(arguments[0].device)
            )
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            given, index, *value = arguments
            index = torch.tensor(index) if isinstance(index, list) else index
            if value and not isinstance(value[0], torch.Tensor):
                value = [torch.tensor(value[0], dtype=given.dtype)]
            arguments = given, index, *value
        return function(*map(renamed, arguments), **options)


class Device(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        self.waits = Counter()
        """By operation."""
        Device.current = self

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, kind = dict(options or {}), operation.overloadpacket
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        here = [x for x in tensors if isinstance(x, OnDevice)]
        target = options.get("device")
        stays = torch.device(target).type != "cpu" if target else bool(here)
        if not (here or stays):
            return operation(*arguments, **options)
        if operation.namespace == "mkldnn" or "_for_cpu" in str(kind):
            raise RuntimeError(f"{kind} has no CUDA kernel")
        if (composed := operation.decompose) and torch._C._dispatch_has_kernel_for_dispatch_key(
            operation.name(), "CompositeImplicitAutograd"
        ):  # inference mode hands these over whole
            with self:
                return composed(*arguments, **options)
        on_host = [x for x in tensors if not isinstance(x, OnDevice) and x.ndim]
        if kind in _TAKE_HOST_INDICES:
            on_host = [x for x in on_host if not any(x is index for index in arguments[1])]
        if here and on_host and kind is not aten.copy_:
            raise RuntimeError(f"{kind} got tensors on two devices, cuda:0 and cpu")
        fetches = kind is aten.copy_ and not isinstance(arguments[0], OnDevice)
        masks = kind is aten.index and any(x.dtype == torch.bool for x in tensors[1:])
        if (
            not stays
            or fetches
            or masks
            or kind in (aten._local_scalar_dense, *_SIZE_DEPENDS_ON_VALUES)
        ):
            self.waits[str(kind)] += 1

        if kind is aten.histc:  # CUDA's kernel takes integers too
            values = values_of(arguments[0])
            return OnDevice(operation(values.float(), *arguments[1:], **options).to(values.dtype))
        if target and stays:
            options["device"] = torch.device("cpu")
        result = operation(*tree_map(values_of, arguments), **tree_map(values_of, options))
        written = {id(values_of(x)): x for x in tensors} if operation._schema.is_mutable else {}

        def placed(x):
            if not isinstance(x, torch.Tensor) or not stays:
                return x
            if id(x) in written:
                return written[id(x)]
            # A view of a weight is no inference tensor, even in inference mode.
            with (
                torch.inference_mode(here[0].is_inference()) if operation.is_view else nullcontext()
            ):
                return OnDevice(x)

        return tree_map(placed, result)

    def flex_attention(self, query, key, value, *, block_mask, scale, enable_gqa):
        """Under a dense mask, made of the blocks and the function that the kernel would get."""
        assert all(each.is_cuda for each in (query, key, value, block_mask.kv_indices))
        length = query.shape[2]
        mask = create_mask(block_mask.mask_mod, 1, 1, length, length, query.device)
        blocks = block_mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask & blocks, scale=scale, enable_gqa=enable_gqa
        )


def values_of(x):
    return x.on_host if isinstance(x, OnDevice) else x


@contextmanager
def fake_cuda():
    device = Device()
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": torch.zeros(1),
        "device": nullcontext(),
        "get_device_properties": SimpleNamespace(memory_clock_rate=1e6, memory_bus_width=384),
        "get_device_capability": (8, 6),
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state", "synchronize"]),
    }
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    fetch = _disable_current_modes()(loading.fetch)  # transformers loads into real meta tensors
    torch.__future__.set_swap_module_params_on_conversion(True)
    with (
        patch.multiple(torch.cuda, **functions),
        patch.object(attention, "_compiled_flex", lambda: device.flex_attention),
        torch.autograd.set_multithreading_enabled(False),
        patch.object(loading, "fetch", fetch),
        CudaAsMeta(),
        device,
    ):
        yield device
