"""Gives the card values. An operation runs on "CUDA" for its checks, then on the CPU in the same memory.

A hollow card computes only whole numbers and truth values, and reads every other number as zero.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in import attention

_CPU = torch.device("cpu")
_mute = ctypes.CDLL(None).stand_in_mute
_NEED_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "is_set_to"),
    *("resize_storage_bytes_", "record_stream", "is_pinned", "_pin_memory", "_unsafe_view", "detach", "lift_fresh"),
    *("_has_compatible_shallow_copy_type", "_reinterpret_tensor"),
}
# Their host code reads what their kernels wrote.
_READ_BACK = {"nonzero", "masked_select", "_unique2", "equal", "allclose", "isin", "repeat_interleave"}
_READ_BACK |= {"int8_vectorwise_quant", "int8_mixed_scaled_mm"}


def start(_torch: ModuleType) -> None:
    """In this thread, and in those that Python starts from now on."""
    _VALUES.__enter__()
    run = threading.Thread.run

    def run_with_values(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(_VALUES)
        run(thread)

    threading.Thread.run = run_with_values  # type: ignore[assignment]


def fold_constants_with_values(passes: ModuleType) -> None:
    """Inductor computes constants on the card, with all modes turned off, and writes them into its kernels."""
    fold = passes.UniformValueConstantFolder.run

    def fold_with_values(folder: Any) -> Any:
        with mock.patch.object(Values, "is_hollow", False), _VALUES:
            return fold(folder)

    passes.UniformValueConstantFolder.run = fold_with_values


class Values(TorchDispatchMode):
    is_hollow = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or nothing would be compiled

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(operation)
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        if not _has_kernel(operation):
            return operation(*args, **kwargs)
        places = (getattr(leaf, "device", leaf) for leaf in leaves((args, kwargs)))
        devices = {place.type: place for place in places if isinstance(place, torch.device)}
        if "cuda" not in devices or "meta" in devices:
            return operation(*args, **kwargs)

        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            args = args[0], _without_masks(args[1]), *args[2:]

        def compute() -> Any:
            return _on_cpu(operation, *_map(_as_host_input, (args, kwargs)))

        if name in _READ_BACK:
            torch.cuda.synchronize()
            return _map(lambda value: _on_card(value, devices["cuda"]) if torch.is_tensor(value) else value, compute())
        result = _muted(lambda: operation(*args, **kwargs))
        if name == "_local_scalar_dense":
            return compute()
        written = leaves(_mutated(operation, args, kwargs) if operation._schema.is_mutable else result)
        # The seeds of attention and the masks of dropout are whole numbers, but only ever applied to others.
        needed = written[:1] if "attention" in name or "dropout" in name else written
        if all(_is_unknown(tensor) for tensor in needed if isinstance(tensor, Tensor)):
            return result
        values = compute()
        if not operation._schema.is_mutable:
            for tensor, value in zip(written, leaves(values), strict=False):
                if isinstance(tensor, Tensor) and value is not None and tensor.numel() and not _is_unknown(tensor):
                    is_whole = value.numel() == tensor.numel()
                    as_host(tensor).copy_(value.reshape(tensor.shape) if is_whole else value.sum_to_size(tensor.shape))
        return result


_VALUES = Values()  # held here, as the compiler would free a mode that only torch's stack holds


def leaves(tree: Any) -> list[Any]:
    """Several times as fast as torch's `tree_leaves`, which tells when it is called for every operation."""
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return leaves(list(tree.values())) if isinstance(tree, dict) else [tree]


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_map(function, branch) for branch in tree)
    return {key: _map(function, branch) for key, branch in tree.items()} if isinstance(tree, dict) else function(tree)


@functools.cache
def name_of(operation: Any) -> str:
    return str(operation._schema.name.partition("::")[2])


def by_name(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs


@functools.cache
def _has_kernel(operation: Any) -> bool:
    is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
    return not (is_view or name_of(operation) in _NEED_NO_KERNEL or "c10d" in operation.namespace)


def _mutated(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = by_name(operation, args, kwargs)
    return [given.get(argument.name) for argument in operation._schema.arguments if argument.is_write]


def _muted(call: Callable[[], Any]) -> Any:
    _mute(True)
    try:
        return call()
    finally:
        _mute(False)


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """CUDA too first finds the places where a mask is true, and waits for them."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and index.is_cuda:
            torch.cuda.synchronize()
            found += [_on_card(places, index.device) for places in as_host(index).nonzero().unbind(1)]
        else:
            found.append(index)
    return found


def _is_unknown(tensor: Tensor) -> bool:
    """One byte a value is a mask or quantized weights, and a hollow card has no room for the second."""
    is_quantized = tensor.dtype in (torch.int8, torch.uint8)
    return Values.is_hollow and tensor.is_cuda and (tensor.is_floating_point() or is_quantized)


def as_host(tensor: Tensor) -> Tensor:
    """The same memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())


def _as_host_input(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return _CPU
    if not (isinstance(leaf, Tensor) and leaf.is_cuda):
        return leaf
    return torch.zeros((), dtype=leaf.dtype).expand(leaf.shape) if _is_unknown(leaf) else as_host(leaf)


def _on_card(values: Tensor, device: torch.device) -> Tensor:
    tensor = torch.empty(values.shape, dtype=values.dtype, device=device)
    if not _is_unknown(tensor):
        as_host(tensor).copy_(values)
    return tensor


def _on_cpu(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The CPU lacks some of CUDA's operations, and takes fewer mixtures of types in others."""
    name = name_of(operation)
    if name in ("_flash_attention_forward", "_flash_attention_backward"):
        return attention.packed(by_name(operation, args, kwargs))
    if "scaled_dot_product" in name:
        return attention.padded(by_name(operation, args, kwargs))
    if name in ("mm", "addmm") and operation._overloadname.startswith("dtype"):
        *tensors, dtype = args
        return getattr(torch, name)(*(tensor.to(dtype) for tensor in tensors), **kwargs)
    if name in ("_softmax", "_log_softmax"):
        return operation(args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return operation(args[0].float(), args[1].float(), args[2], torch.float32)
    if "layer_norm" in name:
        args = _map(lambda value: value.float() if torch.is_tensor(value) else value, args)
    return operation(*args, **kwargs)
