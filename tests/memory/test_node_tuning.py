"""Tuning on the node. A GPU's trial steps are played by functions of their size."""

import dataclasses
import math
import mmap
import types

import pytest
import torch

import tiny
from benchmarks.memory_trace import LiveBytes
from launcher.api import Job, JobError, Memory, Train
from retorta_ml.memory import probes
from retorta_ml.memory.readings import with_mapped_weights
from retorta_ml.memory.sizing import USEFUL_TOKENS, Sizing, confirm_sizing
from retorta_ml.memory.tuning import Needs, decide, tune_memory
from retorta_ml.memory.watch import MemoryWatch
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network

MIB = 2**20


class Node:
    """An allocation and a reporter, as far as tuning uses them."""

    device, cpus, shrinks, offers = "cpu", 1, 0, False

    def __init__(self, limit=2**40, used=0, source="cgroup", **train):
        self.train = Train(optimizer="adamw", **train)
        self.reading, self.events, decisions = Memory(limit, used, source), [], {}
        self.remember, self.recall = decisions.__setitem__, decisions.get

    def memory(self):
        return self.reading

    warn = Job.warn

    def tune(self, model, longest):
        limit, self.offers = tune_memory(model, self.train, Needs(longest, shrinks=self.shrinks), self, self)
        return limit

    def event(self, name, _message, /, **details):
        self.events.append(types.SimpleNamespace(name=name, **details))


def model_of(kind, **changes):
    family = {"encoder": "classifier"}.get(tiny.KINDS[kind][1], tiny.KINDS[kind][1])
    return Model(None, Network(tiny.make_model(kind, **changes), family, torch.float32, 512), None, None)


def peak(tokens, recomputes):
    return 1000 + tokens * (1 if recomputes else 10)


@pytest.mark.parametrize(
    ("limit", "train", "before", "expected"),
    [
        (10**7, {}, None, (USEFUL_TOKENS["cpu"], False)),
        (5000, {}, None, (300, False)),
        (4000, {"memory_reserve": 0.0}, None, (300, False)),
        (1500, {}, None, (200, True)),
        (1500, {"gradient_checkpointing": False}, None, (100, False)),
        (10**7, {"gradient_checkpointing": True}, Sizing(200, False), (USEFUL_TOKENS["cpu"], True)),
        (10**7, {}, Sizing(200, True), (200, True)),
        (5000, {}, Sizing(700, False), (300, False)),
        (5000, {"micro_batch": 4}, None, (400, True)),
    ],
)
def test_the_largest_useful_micro_batch_leaves_the_reserve(limit, train, before, expected):
    sizing, _ = decide(peak, Memory(limit, 0, "cgroup"), Train(**train), 100, "cpu", before)
    assert dataclasses.astuple(sizing) == expected


@pytest.mark.parametrize(
    ("room", "may_recompute", "expected"),
    [(10**5, True, (900, False)), (6000, True, (400, False)), (1500, True, (100, True)), (1500, False, (100, False))],
)
def test_trial_steps_shrink_first_and_recompute_last(room, may_recompute, expected):
    def trial(tokens, recomputes):
        return size if (size := peak(tokens, recomputes)) < 1.3 * room else math.inf

    sizing, last = confirm_sizing(Sizing(900, False), trial, room, least=100, may_recompute=may_recompute)
    assert dataclasses.astuple(sizing) == expected
    assert last == trial(*expected)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert-teacher"])
def test_probes_leave_weights_gradients_and_generator_alone(kind):
    model = model_of(kind)
    weights = {name: tensor.clone() for name, tensor in model.network.module.state_dict().items()}
    generator = torch.get_rng_state()
    Node().tune(model, 64)
    probes.rehearse(model.network, 128, 64)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.network.module.state_dict().items())
    assert all(parameter.grad is None for parameter in model.network.module.parameters())
    assert not model.network.module.training


@pytest.mark.parametrize(("kind", "depth"), [("gpt2", "n_layer"), ("llama", "num_hidden_layers"), ("t5", "num_layers")])
@pytest.mark.parametrize("recomputes", [False, True])
def test_tiny_probes_foresee_a_whole_step(kind, depth, recomputes):
    model, node = model_of(kind, **{depth: 8}), Node(gradient_checkpointing=recomputes, batch_size=3)
    tokens = node.tune(model, 256).tokens
    with LiveBytes() as live:
        probes.rehearse(model.network, tokens, 256)
    foreseen = node.events[0].expected_peak_bytes - with_mapped_weights(node.memory()).used
    assert live.peak < foreseen < 4 * live.peak


def test_a_small_budget_turns_checkpointing_on_and_a_smaller_is_refused_unprobed(monkeypatch):
    monkeypatch.setattr("retorta_ml.memory.tuning.with_mapped_weights", lambda memory: memory)
    model, node = model_of("gpt2", n_layer=8), Node(limit=32 * MIB)
    node.tune(model, 256)
    assert model.network.module.is_activation_checkpointing
    assert node.events[0].expected_peak_bytes <= 0.8 * 32 * MIB

    model = model_of("gpt2")
    with LiveBytes() as live, pytest.raises(JobError, match="more memory with mem="):
        Node(limit=MIB).tune(model, 256)
    assert live.peak == 0


def test_mapped_weights_count_before_they_are_read(tmp_path):
    path, node = tmp_path / "model.safetensors", Node()
    with path.open("w+b") as file:
        file.truncate(64 * MIB)
        before = with_mapped_weights(node.memory()).used
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
            assert with_mapped_weights(node.memory()).used - before == 64 * MIB
            mapping[: 16 * MIB] = bytes(16 * MIB)  # now private, so the job's own reading has them
            assert with_mapped_weights(node.memory()).used - before == 48 * MIB


def test_each_threshold_warns_once():
    node = Node(limit=100 * 2**30)
    watch = MemoryWatch(node, node)
    for share in (50, 81, 85, 70, 91, 95, 82):
        watch.warn_if_full("GPU", share, 100)
        node.reading = Memory(100 * 2**30, share * 2**30, "cgroup")
        assert watch.read()["host_bytes"] == share * 2**30
    assert [(event.memory, event.share) for event in node.events] == [("GPU", 0.8), ("GPU", 0.9), ("host", 0.9)]


@pytest.mark.parametrize(
    ("train", "limits"),
    [
        ({}, [(400, None, False), (200, None, False), (100, None, False), (100, None, True)]),
        ({"batch_size": 2, "gradient_checkpointing": False}, [(400, None, False), (100, None, False)]),
        ({"micro_batch": 4, "gradient_checkpointing": False}, [(2**31, count, False) for count in (4, 2, 1)]),
    ],
)
def test_each_shrink_halves_what_a_step_can_fill_and_is_offered_while_it_helps(train, limits):
    node = Node(**train)
    for node.shrinks, expected in enumerate(limits):
        node.offers, model = False, model_of("gpt2")
        limit = node.tune(model, 100)
        assert (limit.tokens, limit.examples, model.network.module.is_activation_checkpointing) == expected
        assert node.offers == (expected != limits[-1])
