"""A model of the time that an A40 would take: each operation is bound by its FLOPs, its bytes or its launches."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from stand_in import counts
from stand_in.values import as_host, by_name, leaves, name_of

FLOPS_PER_S, BYTES_PER_S, LAUNCH_S = 110e12, 580e9, 3e-6


@dataclasses.dataclass
class Cost:
    launches: int = 0
    seconds: float = 0.0


class Profile(TorchDispatchMode):
    """While it is entered, `costs` adds up by the name of the operation or of Triton's kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: dict[str, Cost] = collections.defaultdict(Cost)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, kwargs = counts().launches, kwargs or {}
        result = operation(*args, **kwargs)
        if launches := counts().launches - before:
            name, given = name_of(operation), by_name(operation, args, kwargs)
            self.add(name, launches, _flops(name, given), _moved_bytes(name, given, result))
        return result

    def add(self, name: str, launches: int, flops: float, moved_bytes: int) -> None:
        self.costs[name].launches += launches
        self.costs[name].seconds += max(flops / FLOPS_PER_S, moved_bytes / BYTES_PER_S, launches * LAUNCH_S)


@contextlib.contextmanager
def profiling() -> Iterator[dict[str, Cost]]:
    """Triton's kernels pass by torch's dispatcher. Each is taken to move every tensor that it is given once."""
    profile = Profile()

    def counted(kind: type) -> Any:
        run = kind.run  # type: ignore[attr-defined]

        def run_and_count(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            profile.add(kernel.fn.__name__, 1, 0, _bytes_of((args, kwargs)))
            return run(kernel, *args, **kwargs)

        return mock.patch.object(kind, "run", run_and_count)

    with counted(CachingAutotuner), counted(JITFunction), profile:
        yield profile.costs


def _bytes_of(tree: Any) -> int:
    """A dimension that is only broadcast is read once."""
    tensors = (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda)
    return sum(t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)


def _moved_bytes(name: str, given: dict[str, Any], result: Any) -> int:
    if name in ("zeros_like", "new_zeros", "ones_like", "zero_", "fill_", "nll_loss_backward"):
        return _bytes_of(result)
    if name in ("embedding", "index_select", "index", "gather", "nll_loss_forward"):
        return 2 * _bytes_of(result)
    if name in ("index_put_", "index_add_"):  # the rows are read, and added where they belong
        return 3 * _bytes_of(given.get("values", given.get("source")))
    if name == "_fused_adamw_":  # it reads four tensors and writes three, and the gradient too if it scales that
        return (7 + (given.get("grad_scale") is not None)) * _bytes_of(given["self"])
    is_only_written = name == "copy_" or given.get("out") is not None
    return _bytes_of(given) + (0 if is_only_written else _bytes_of(result))


def _flops(name: str, given: dict[str, Any]) -> float:
    if name.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
        left, right = [value for key, value in given.items() if isinstance(value, Tensor) and key != "out"][-2:]
        return 2.0 * left.numel() * right.shape[-1]
    if "attention" not in name:
        return 0
    query, key = given["query"], given["key"]
    if query.ndim == 3:  # examples that lie end to end
        pairs = sum(q * k for q, k in zip(*(_lengths(given[f"cum_seq_{side}"]) for side in "qk"), strict=True))
        products = pairs * query[0].numel()
    else:
        products = query.numel() * key.shape[2]
    return (10 if "backward" in name else 4) * products / (2 if given.get("is_causal") else 1)


def _lengths(edges: Tensor) -> list[int]:
    return list(as_host(edges).diff().tolist())
