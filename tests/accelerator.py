"""A second device for machines without a GPU. It computes on the CPU, and is as strict as CUDA about mixing the two.

Importing this module makes it the process's accelerator for good, so only a test process of its own should.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
AS_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
COPIES = (aten._copy_from.default, aten._copy_from_and_resize.default)
INDEXING = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")  # their indices may be on the CPU


class Module(_DummyBackendModule):
    """Its random numbers are the CPU's."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


_setup_privateuseone_for_python_backend("mock", Module())
torch.Generator = Generator
# It has no allocator, so its tensors must be copied and pickled whole, as those of a device without storage are.
_has_storage = torch._C._has_storage
torch._C._has_storage = lambda x: x.device.type != "mock" and _has_storage(x)
DEVICE = torch.device("mock", 0)


def on_host(x):
    if x.device.type != "mock":
        return x
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())


def on_device(host, storages):
    """A tensor that shows the memory of `host`, in one of the `storages` if that holds it already."""
    memory = host.untyped_storage()
    storage = next((each for each in storages if each.host is memory and each.nbytes() == memory.nbytes()), None)
    if storage is None:
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
        storage.host = memory
    empty, layout = (
        torch._C._acc.create_empty_tensor((0,), host.dtype),
        (host.storage_offset(), host.shape, host.stride()),
    )
    return aten.set_.source_Storage_storage_offset.redispatch(AS_CPU, empty, storage, *layout)


def run(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    checked = [args[0], *args[2:3]] if op._schema.name in INDEXING else tensors
    if op not in COPIES and any(x.is_cpu and x.dim() for x in checked):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    hosts = {id(x): on_host(x) for x in tensors}
    storages = [x.untyped_storage() for x in tensors if not x.is_cpu]
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    # A number that stood for a tensor arrives unwrapped.
    args = [
        torch.tensor(x) if isinstance(x, int | float) and isinstance(wanted.type, torch.TensorType) else x
        for x, wanted in zip(args, op._schema.arguments, strict=False)
    ]

    def lift(host):
        given = next((x for x in tensors if hosts[id(x)] is host), None)
        if given is None:
            return on_device(host, storages)
        if (given.shape, given.stride()) != (host.shape, host.stride()):  # it was resized
            given.data = on_device(host, storages)
        return given

    return tree_map_only(torch.Tensor, lift, args[1].copy_(args[0]) if op in COPIES else op(*args, **kwargs))


_library = torch.library.Library("_", "IMPL")
_library.fallback(run, "PrivateUse1")


def lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    i, f, g, o = sum(part for part in (from_x, from_h, bias_x, bias_h) if part is not None).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, c


def gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    x, y = ((part if bias is None else part + bias).chunk(3, 1) for part, bias in ((from_x, bias_x), (from_h, bias_h)))
    fresh = (x[2] + (x[0] + y[0]).sigmoid() * y[2]).tanh()
    return fresh + (x[1] + y[1]).sigmoid() * (h - fresh), h


# PyTorch expects an accelerator to bring these itself.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _kernels.impl(_op, partial(run, _op), "PrivateUse1")
