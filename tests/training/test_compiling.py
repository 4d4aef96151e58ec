"""Whether a run is compiled, on the CPU. All but the first test trace as usual, and then run the graphs eagerly."""

import functools
import itertools

import pytest
import torch

from launcher.errors import Transient
from results import COMPARABLE, assert_same_training
from retorta_ml.models import head, trainable
from retorta_ml.training import compiling
from support import events_of

pytestmark = pytest.mark.slow

DISTILL = (*COMPARABLE, "job=distill", "job.teacher={llama-teacher}", "job.student={llama}", "train.max_steps=3")
GPT2 = (*COMPARABLE, "job=finetune", "job.model={gpt2}", "train.max_steps=3")


@pytest.fixture(autouse=True)
def _own_compiler(monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "")  # so that they are restored
        monkeypatch.delenv(name)
    torch.compiler.reset()


def _faithful(graph, _inputs):
    return graph


def _failing(_graph, _inputs):
    raise OSError("no compiler\nand a long story")


def _doubling_gradients(graph, _inputs):
    def run(*inputs):
        return graph(*(2 * x - x.detach() if getattr(x, "requires_grad", False) else x for x in inputs))

    return run


def _compile_with(backend, _rank=None, patch=setattr):
    for module in (head, trainable, compiling):
        patch(module, "compiled", functools.cache(functools.partial(torch.compile, dynamic=True, backend=backend)))


def outcomes(run):
    return [event["reason"] or "compiled" for event in events_of(run, "compile")]


def test_a_compiled_run_learns_what_an_eager_one_does_and_keeps_its_kernels_for_the_next_attempt(train, monkeypatch):
    from torch._dynamo.utils import counters

    # Vectorized kernels take far longer to build, after a trial of each instruction set.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    words = *GPT2, "train.dropout=0.1", "train.gradient_checkpointing=true"
    train(*words, "train.compile=true", stop_at=1)
    torch.compiler.reset()
    counters.clear()
    run = train(*words, "train.compile=true")
    assert outcomes(run) == ["compiled"] * 2
    assert counters["inductor"]["fxgraph_cache_hit"]
    assert not counters["inductor"]["fxgraph_cache_miss"]
    assert any((run.parent / ".retorta-cache/compiled").iterdir())
    assert_same_training(run, train(*words, "name=eager"))


@pytest.mark.parametrize(
    ("backend", "words", "outcome"),
    [
        (_faithful, DISTILL, "compiled"),
        (_failing, DISTILL, "compiling failed (OSError: no compiler)"),
        (_doubling_gradients, GPT2, "gradient"),
    ],
)
def test_whatever_the_compiler_does_the_result_is_eagers(train, monkeypatch, backend, words, outcome):
    _compile_with(backend, patch=monkeypatch.setattr)
    run = train(*words, "train.compile=true")
    assert outcome in outcomes(run)[0]
    assert_same_training(run, train(*words, "name=eager"))


def test_auto_compiles_a_long_run_and_then_all_of_its_attempts(train, monkeypatch):
    _compile_with(_faithful, patch=monkeypatch.setattr)
    monkeypatch.setattr(compiling, "_AUTO_DEVICES", ("cpu",))
    assert "would not repay" in outcomes(train(*GPT2, "name=short"))[0]
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "perf_counter", itertools.count(step=101).__next__)  # seconds a step
        train(*GPT2, stop_at=2)
    assert outcomes(train(*GPT2)) == ["compiled"] * 2


def _fail_on_rank_1(rank):
    if rank:
        _compile_with(_failing)
    else:  # it succeeds at once, as what it would trace is never used
        head.compiled = trainable.compiled = compiling.compiled = lambda function, **_: function


def test_ranks_are_all_compiled_or_all_eager(train):
    alone = train(*GPT2, "name=alone")
    words = *GPT2, "train.compile=true"
    replicated = train(*words, "name=ddp", ranks=2, before=_fail_on_rank_1)
    sharded = train(*words, "train.parallel=fsdp", ranks=2, before=functools.partial(_compile_with, _faithful))
    assert outcomes(replicated) + outcomes(sharded) == ["compiling failed (OSError: no compiler)", "compiled"]
    assert_same_training(replicated, alone)
    assert_same_training(sharded, alone)


def _fail_in_rank_1s_layers(rank):
    _fail_on_rank_1(rank)
    compiling.compiled = lambda function: function


def test_sharded_ranks_go_on_without_a_compiler_and_start_again_after_a_later_failure(train):
    words = *GPT2, "train.compile=true", "train.parallel=fsdp"
    assert "no compiler" in outcomes(train(*words, "name=none", ranks=2, before=_fail_on_rank_1))[0]
    for _ in range(2):
        with pytest.raises((Transient, RuntimeError)):
            train(*words, ranks=2, before=_fail_in_rank_1s_layers)
    assert "ended while they compiled" in outcomes(train(*words, ranks=2, before=_fail_in_rank_1s_layers))[0]
