"""The loop's small decisions."""

import copy

import pytest
import torch
from hypothesis import given, strategies as st

from launcher.api import Train
from retorta_ml.memory.micro_batches import MicroBatchLimit, cut
from retorta_ml.models.packing import make_spans
from retorta_ml.models.precision import choose_precision
from retorta_ml.training.meter import advise
from retorta_ml.training.optimizer import Updater, total_norm
from retorta_ml.training.schedule import indices_of_step, lr_factor, plan_schedule, should_save, steps_per_epoch


@given(
    st.lists(st.integers(1, 100), min_size=1),
    st.integers(1, 300),
    st.none() | st.integers(1, 5),
    st.booleans(),
)
def test_a_cut_keeps_every_example_and_its_limit(sizes, tokens, examples, packed):
    groups = cut(sizes, MicroBatchLimit(tokens, examples), packed=packed)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    for group in groups:
        lengths = [sizes[index] for index in group]
        assert len(group) == 1 or (sum(lengths) if packed else max(lengths) * len(group)) <= tokens
        assert len(group) <= (examples or len(sizes))


@given(st.integers(20, 60), st.integers(1, 70), st.integers(0, 99))
def test_each_epoch_has_every_example_once_in_a_new_order(count, batch_size, seed):
    steps = steps_per_epoch(count, batch_size)
    seen = [index for step in range(1, 2 * steps + 1) for index in indices_of_step(step, count, batch_size, seed)]
    assert sorted(seen[:count]) == sorted(seen[count:]) == list(range(count))
    assert seen[:count] != seen[count:]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
def test_schedules_are_those_of_transformers_without_its_idle_first_step(schedule):
    import transformers

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    (theirs,) = set(transformers.get_scheduler(name, optimizer, 10, 100).lr_lambdas)
    ours = [lr_factor(step, 100, Train(schedule=schedule, warmup=0.1)) for step in range(1, 101)]
    assert ours == pytest.approx([theirs(step) for step in (*range(1, 11), *range(10, 100))])


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_updates_equal_plain_clipping_and_optimizers_and_skip_what_is_not_finite(name):
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    updater = Updater(list(ours.parameters()), Train(optimizer=name, weight_decay=0.1), torch.float32, print)
    groups = [{"params": [theirs.weight], "weight_decay": 0.1}, {"params": [theirs.bias], "weight_decay": 0}]
    plain = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
    optimizer = plain(groups, lr=0.1, **({"momentum": 0.9} if name == "sgd" else {}))
    for size in (float("nan"), 10.0, 0.01, float("inf"), 3.0):
        inputs = torch.randn(4, 5)
        for model in (ours, theirs):
            (model(inputs).square().mean() * size).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        assert updater.update(0.1).isfinite() == norm.isfinite()
        if norm.isfinite():
            optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_8_bit_adam_keeps_the_state_of_embeddings_in_32_bits():
    table, matrix = (torch.nn.Parameter(torch.ones(64, 64)) for _ in range(2))
    updater = Updater([table, matrix], Train(optimizer="adamw_8bit"), torch.float32, print, [table])
    (table + matrix).sum().backward()
    updater.update(0.1)
    assert [state["state1"].dtype for state in updater.states()] == [torch.float32, torch.uint8]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=20))
def test_a_grid_holds_each_example_whole_in_one_row(lengths):
    grid = make_spans(lengths, torch.from_numpy, with_grid=True).grid
    rows, width = grid.examples.shape
    assert grid.tokens[grid.cells].tolist() == list(range(sum(lengths)))
    assert (grid.examples >= 0).sum() == sum(lengths)
    for example, cells in enumerate(grid.cells.split(lengths)):
        assert grid.examples[cells[0] // width, cells % width].tolist() == [example] * len(cells)
        assert cells.diff().eq(1).all()
    assert rows <= 2 * sum(lengths) / width + 2


@given(st.floats(0.05, 20), st.floats(0.01, 70), st.integers(10, 500))
def test_saving_takes_a_fiftieth_of_a_run_at_most(step_s, pause_s, save_steps):
    unsaved_s, longest_unsaved_s, saves = 0, 0, 0
    for step in range(1, 2001):
        unsaved_s += step_s
        longest_unsaved_s = max(longest_unsaved_s, unsaved_s)
        if should_save(Train(), is_its_step=step % save_steps == 0, unsaved_s=unsaved_s, pause_s=lambda: pause_s):
            unsaved_s, saves = 0, saves + 1
    assert saves * pause_s <= 0.0201 * 2000 * step_s
    assert longest_unsaved_s <= max(600, 50 * pause_s) + 2 * step_s


def test_the_steps_that_a_user_sets_are_saved_whatever_that_takes():
    assert should_save(Train(save_steps=5), is_its_step=True, unsaved_s=1, pause_s=lambda: 100)


def test_the_norm_of_a_large_gradient_is_accurate():
    gradient = torch.randn(20_000, 768, generator=torch.Generator().manual_seed(0))
    assert total_norm([gradient]).item() == pytest.approx(gradient.double().norm().item(), rel=1e-6)


def test_fp16_lowers_its_loss_scale_after_an_overflow():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    updater = Updater([weight], Train(optimizer="adamw"), torch.float16, print)
    before = updater.loss_scale().item()
    weight.grad = torch.full_like(weight, torch.inf)
    updater.update(0.1)
    assert (updater.loss_scale().item(), weight.sum().item()) == (before / 2, 4)


@pytest.mark.parametrize(
    ("capability", "overflows", "chosen"),
    [
        (None, False, "fp32"),
        ((8, 0), True, "bf16"),
        ((7, 5), False, "fp16"),
        ((7, 5), True, "fp32"),
        ((6, 1), False, "fp32"),
    ],
)
def test_auto_precision(capability, overflows, chosen):
    assert choose_precision(capability, overflows=overflows)[0] == chosen


@pytest.mark.parametrize(
    ("examples", "logging_steps", "save_steps"),
    [(600, 5, 18), (3000, 10, 93), (9000, 20, 281), (50_000, 50, 500), (10**6, 100, 500)],
)
def test_schedule_follows_the_data(examples, logging_steps, save_steps):
    schedule = plan_schedule(Train(), examples)
    assert (schedule.logging_steps, schedule.save_steps) == (logging_steps, save_steps)


@pytest.mark.parametrize(
    ("change", "key"),
    [({"on_gpu": False}, "gpus=1"), ({"tokens_per_step": 300}, "train.batch_size"),
     ({"tokens_per_example": 3000}, "data.max_length"), ({"parameters": 7 * 10**9}, "train.lora_rank")],
)  # fmt: skip
def test_a_slow_run_is_told_the_key_that_helps(change, key):
    brisk = dict(on_gpu=True, tokens_per_step=8000, tokens_per_example=200, parameters=10**8, recomputes=False)
    assert advise(**brisk) == []
    assert [key in reason for reason in advise(**brisk | change)] == [True]
