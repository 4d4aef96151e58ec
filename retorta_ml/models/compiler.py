"""torch.compile, set up so that one compilation serves every layer of a kind and every length."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_MOST_THREADS = 8  # each is a process with its own torch


def set_up_compiler(cache: Path, cpus: int) -> None:
    import torch._dynamo.config
    import torch._inductor.config
    import torch.fx.experimental._config

    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    torch._inductor.config.compile_threads = min(cpus, _MOST_THREADS)
    # Dropout draws what it would draw eagerly, so the two can be compared, and a run may change between them.
    torch._inductor.config.fallback_random = True
    # This fusion would be compiled again for each doubling of the tokens.
    torch._inductor.config.triton.mix_order_reduction = False
    # Or two sizes that happen to be equal at first would be compiled as one.
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.specialize_float = True
    # The layers of all models begin in one function of transformers, and so share this allowance.
    torch._dynamo.config.recompile_limit = 32
    # Advice to its own developers, and whole kernels with their tracebacks where the caller gives one line.
    warnings.filterwarnings("ignore", module="torch._inductor")
    logging.getLogger("torch._inductor").setLevel(logging.CRITICAL)


@functools.cache
def compiled(function: Callable[..., Any], *, fullgraph: bool = False) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, fullgraph=fullgraph)
