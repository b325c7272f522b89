"""An accelerator for machines that have none. Importing this registers it, for the rest of the process.

Its tensors hold real numbers in the CPU's memory. It refuses what CUDA refuses, and counts the times that the host
would wait for it. It says nothing about kernels, graphs or speed.
"""

from collections import Counter
from operator import attrgetter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

TYPE = "standin"
FIRST, SECOND = f"{TYPE}:0", f"{TYPE}:1"
HOST = torch.device("cpu")
aten = torch.ops.aten

waits = Counter()  # by operator
refused_dtypes = set()  # MPS has no float64

_NEEDS_A_RESULT = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.bincount, aten._unique2, aten.masked_select}
_TAKES_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Backend(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class Remote(torch.Tensor):
    """A tensor on the device. `local` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local, device):
        if local.dtype in refused_dtypes:
            raise TypeError(f"This device has no {local.dtype}.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=device, **layout)
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, *args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.local} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.local.data_ptr()


def _converted(value, kind, convert):
    """With each `kind` in it converted. PyTorch's own tree functions would take most of the tests' time."""
    if isinstance(value, kind):
        return convert(value)
    return (
        type(value)([_converted(part, kind, convert) for part in value]) if isinstance(value, list | tuple) else value
    )


def _unwrapped(value):
    return _converted(value, Remote, attrgetter("local"))


def _device_of(operator, args, kwargs):
    """Where the result goes. Only copies, indices and single numbers may come from another device."""
    kind, tensors = operator.overloadpacket, []
    _converted([*args, *kwargs.values()], torch.Tensor, tensors.append)
    if kind in _TAKES_INDICES:
        indices = [index for index in args[1] if index is not None]
        if args[0].device != HOST:
            waits[kind] += sum(index.device == HOST or index.dtype == torch.bool for index in indices)
        tensors = [each for each in tensors if not (each.device == HOST and any(each is index for index in indices))]
    devices = {each.device for each in tensors if each.ndim or each.device != HOST or kind in (aten.cat, aten.stack)}
    if operator._schema.is_mutable:
        devices.add(tensors[0].device)
    if len(devices) > 1 and kind is not aten._has_compatible_shallow_copy_type:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {devices}.")
    device = torch.device(kwargs.get("device") or next(iter(devices), HOST))
    if device.type == TYPE and kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} got the host's generator for a tensor on {device}.")
    return torch.device(TYPE, device.index or 0) if device.type == TYPE else device


def _note_transfer(source, target, non_blocking):
    if (source == HOST) != (target == HOST) and (target == HOST or not non_blocking):
        waits["to the host" if target == HOST else "to the device"] += 1


def _copy(target, source, non_blocking=False):
    _note_transfer(source.device, target.device, non_blocking)
    _unwrapped(target).copy_(_unwrapped(source))
    return target


def _dispatch(operator, *args, **kwargs):
    is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    if is_composite and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if operator.overloadpacket is aten.copy_:
        return _copy(*args, **kwargs)
    device = _device_of(operator, args, kwargs)
    if operator.overloadpacket is aten._to_copy:
        _note_transfer(args[0].device, device, kwargs.get("non_blocking"))
    waits[operator.overloadpacket] += operator.overloadpacket in _NEEDS_A_RESULT
    on_host = {name: HOST if name == "device" else _unwrapped(value) for name, value in kwargs.items()}
    result = operator(*_unwrapped(args), **on_host)
    if device.type != TYPE:
        return result
    changes_shape = torch.Tag.inplace_view in operator.tags
    if operator._schema.is_mutable and not changes_shape and result is _unwrapped(args[0]):
        return args[0]
    result = _converted(result, torch.Tensor, lambda local: Remote(local, device))
    return return_and_correct_aliasing(operator, args, kwargs, result) if changes_shape else result


_setup_privateuseone_for_python_backend(TYPE, _Backend())
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and this device has no allocator
torch.__future__.set_swap_module_params_on_conversion(True)
# Autograd has no thread for the second device, and leaving inference mode would turn its threads on again.
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", lambda source, target, *more: _copy(target, source, *more), "PrivateUse1")
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.default,
    aten.arange.start,
):
    _library.impl(_factory, lambda *args, _own=_factory, **kwargs: _dispatch(_own, *args, **kwargs), "PrivateUse1")
