"""What the loop survives by itself, and what it stops for with the last good checkpoint kept."""

import contextlib
import functools
import os
import shutil
import signal
import threading

import pytest
import torch
from hypothesis import given, strategies as st

from faulty import faulty_gpt2
from launcher.api import Job, Train
from launcher.errors import JobError
from launcher.runtime.diagnosis import is_disk_full
from results import COMPARABLE, assert_same_bits, assert_same_training, weights_of
from retorta_ml.training import checkpoint_files, checkpoints as checkpoints_module
from retorta_ml.training.checkpoints import Checkpoints
from retorta_ml.training.optimizer import Updater
from support import events_of

pytestmark = pytest.mark.slow

GPT2 = ("job=finetune", "job.model={gpt2}")
LAYOUTS = pytest.mark.parametrize(("ranks", "parallel"), [(1, "auto"), (2, "ddp"), (2, "fsdp")])
ONE_OR_TWO = pytest.mark.parametrize("ranks", [1, 2])


@pytest.fixture
def faulty(models, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return functools.partial(faulty_gpt2, models, tmp_path / "faulty")


def steps(run, event):
    return [found["step"] for found in events_of(run, event)]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@ONE_OR_TWO
def test_a_step_that_runs_out_of_memory_on_one_rank_is_redone_in_smaller_pieces(train, faulty, ranks):
    run = train(*COMPARABLE, *faulty(holds=90, holds_in_evaluation=180, rank=ranks - 1), ranks=ranks)
    redone = events_of(run, "out_of_memory")
    assert {event["rank"] for event in redone} == {ranks - 1}
    assert (redone[0]["step"], redone[-1]["step"] > 0) == (0, True)  # in the first validation, then in a step
    assert len(redone) < 5  # the smaller pieces are kept
    assert_same_training(run, train(*COMPARABLE, *GPT2))


def test_activations_are_recomputed_once_one_example_is_too_much(train, faulty):
    run = train(*COMPARABLE, *faulty(holds=25, recomputing_helps=True))
    assert events_of(run, "out_of_memory")[-1]["change"] == "gradient checkpointing"
    assert_same_training(run, train(*COMPARABLE, *GPT2))


@ONE_OR_TWO
def test_what_no_piece_can_mend_escapes(train, faulty, ranks):
    with pytest.raises(torch.OutOfMemoryError):
        train(*faulty(holds=25, rank=ranks - 1), ranks=ranks)


def _shrink_twice(_rank):
    Job.shrinks = property(lambda _: 2, lambda *_: None)


def test_sharded_ranks_leave_on_running_out_of_memory_and_go_on_once_shrunk(train, faulty):
    words = *COMPARABLE, *faulty(holds=110, rank=1), "train.parallel=fsdp"
    with pytest.raises(torch.OutOfMemoryError):
        train(*words, ranks=2)
    run = train(*words, ranks=2, before=_shrink_twice)
    assert "shrunk 2 time(s)" in events_of(run, "memory_tuning")[-1]["reason"]
    assert_same_training(run, train(*COMPARABLE, *GPT2))


@LAYOUTS
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(train, faulty, ranks, parallel):
    words = *COMPARABLE, f"train.parallel={parallel}", "train.schedule=constant", "train.batch_size=4"
    run = train(*words, *faulty(spoiled_passes=(3, 3), rank=ranks - 1), "train.max_steps=3", ranks=ranks)
    assert (steps(run, "step"), steps(run, "step_skipped")) == ([1, 2], [3])
    assert_same_bits(run, train(*words, *GPT2, "train.max_steps=2", ranks=ranks))


@LAYOUTS
def test_skipping_for_too_long_stops_the_run_also_across_attempts(train, faulty, tmp_path, ranks, parallel):
    words = *faulty(spoiled_passes=(1, 99), rank=ranks - 1), f"train.parallel={parallel}", "train.batch_size=2"
    run = train(*words, "train.max_steps=40", ranks=ranks, stop_at=15)
    with pytest.raises(JobError, match="not finite in 20 steps in a row"):
        train(*words, "train.max_steps=40", ranks=ranks)
    assert steps(run, "step_skipped") == list(range(1, 21))
    assert not (run / "model").exists()


def test_sharded_ranks_lower_their_loss_scale_together(train, faulty):
    words = *COMPARABLE, *faulty(spoiled_passes=(1, 1), rank=0), "train.precision=fp16", "train.batch_size=4"
    run = train(*words, "train.max_steps=3", "train.parallel=fsdp", ranks=2)
    assert steps(run, "step_skipped") == [1]
    assert_same_training(run, train(*words, "train.max_steps=3", "name=alone"), tolerance=5e-3)


def test_a_loss_that_is_not_finite_skips_the_step_whatever_its_gradient():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    updater = Updater([weight], Train(optimizer="adamw"), torch.float32, print)
    weight.grad = torch.ones(2, 2)
    assert not updater.update(0.1, torch.tensor(torch.inf)).isfinite()
    assert weight.eq(1).all()


def test_weights_that_overflow_are_never_saved(train, tmp_path):
    words = *GPT2, "train.weight_decay=1e42", "train.save_steps=1"
    with pytest.raises(JobError, match="weights are not finite after step 1"):
        train(*words, "name=a")
    assert not list(tmp_path.glob("runs/a/checkpoints/*"))


DAMAGES = {
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:1000]),
    "one bit": lambda file: flip(file, file.stat().st_size * 4),
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "missing": os.unlink,
}


def flip(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8 % len(content)] ^= 1 << bit % 8
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "file"),
    [*((damage, "__0_0.distcp") for damage in DAMAGES), ("one bit", ".metadata"), ("missing", "checksums.json")],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, damage, file):
    run = train(*GPT2, "train.save_steps=1", stop_at=4)
    assert checkpoints(run) == ["step-0000003", "step-0000004"]
    DAMAGES[damage](run / "checkpoints/step-0000004" / file)
    train(*GPT2)
    assert steps(run, "resumed") == [3]
    assert_same_bits(run, train(*GPT2, "name=undisturbed"))


def test_with_every_checkpoint_damaged_the_run_starts_over_and_says_so(train):
    run = train(*GPT2, stop_at=4)
    DAMAGES["cut short"](run / "checkpoints/step-0000004/__0_0.distcp")
    train(*GPT2)
    assert "starts over" in events_of(run, "warning")[-1]["message"]
    assert_same_bits(run, train(*GPT2, "name=undisturbed"))


@given(st.integers(0, 2**15), st.sampled_from(["__0_0.distcp", ".metadata", "record.json", "checksums.json"]))
def test_a_flipped_bit_is_noticed_or_harmless(tmp_path_factory, bit, file):
    folder, weights = tmp_path_factory.getbasetemp() / "flipped", {"a": torch.arange(9.0), "b": torch.ones(2, 3)}
    checkpoint_files.write_checkpoint(folder, weights, {"step": 7})
    assert checkpoint_files.open_checkpoint(folder)
    flip(folder / file, bit)
    if stored := checkpoint_files.open_checkpoint(folder):
        stored.load(loaded := {key: torch.empty_like(form, device="cpu") for key, form in stored.forms.items()})
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
        assert stored.record == {"step": 7}


def _write_in_background(_rank=None, patch=setattr):
    """As a job on a GPU does."""
    patch(Checkpoints, "_has_room_to_copy", lambda *_: True)


def _hold_each_write_for_two_steps(_rank, patch=setattr):
    _write_in_background(patch=patch)
    write, update, updates = checkpoint_files.write_checkpoint, Updater.update, threading.Semaphore(0)

    def count_update(*arguments):
        norm = update(*arguments)
        updates.release()
        return norm

    def write_late(folder, *state):
        if folder.name == "step-0000003":
            assert all(updates.acquire(timeout=60) for _ in range(3 + 2)), "training waited for the write"
        write(folder, *state)

    patch(Updater, "update", count_update)
    patch(checkpoints_module, "write_checkpoint", write_late)


@LAYOUTS
def test_a_checkpoint_that_is_written_while_training_goes_on_holds_its_own_step(train, monkeypatch, ranks, parallel):
    words = *GPT2, f"train.parallel={parallel}", "train.save_steps=3", "train.max_steps=8"
    with monkeypatch.context() as patch:
        _hold_each_write_for_two_steps(0, patch.setattr)
        run = train(*words, ranks=ranks, stop_at=5, before=_hold_each_write_for_two_steps)
    assert (steps(run, "checkpoint"), checkpoints(run)) == ([3, 5], ["step-0000003", "step-0000005"])
    shutil.rmtree(run / "checkpoints/step-0000005")
    train(*words, ranks=ranks)
    assert steps(run, "resumed") == [3]
    assert_same_bits(run, train(*words, "name=undisturbed", ranks=ranks))


def _die_in_the_third_save(rank):
    _write_in_background()
    checksum = checkpoint_files._checksum

    def check_or_die(file):
        if rank == 1 and (file.parent.parent / "step-0000002").exists():
            os.truncate(file, 5000)
            os.kill(os.getpid(), signal.SIGKILL)
        return checksum(file)

    checkpoint_files._checksum = check_or_die


def test_a_rank_that_is_killed_while_saving_leaves_the_checkpoint_before(train, tmp_path):
    words = *GPT2, "train.parallel=fsdp", "train.save_steps=1"
    with pytest.raises(ChildProcessError):
        train(*words, "name=a", ranks=2, before=_die_in_the_third_save)
    assert checkpoints(tmp_path / "runs/a") == ["step-0000001", "step-0000002"]
    run = train(*words, "name=a", ranks=2)
    assert steps(run, "resumed") == [2]
    assert_same_bits(run, train(*words, "name=undisturbed", ranks=2))


def _fill_the_last_ranks_disk(rank, ranks, in_background, patch=setattr):
    """Its checkpoint's file becomes a link to the device that is always full."""
    if in_background:
        _write_in_background(patch=patch)
    whole_folder = checkpoint_files.whole_folder

    @contextlib.contextmanager
    def full(path):
        with whole_folder(path) as draft:
            (draft / f"__{ranks - 1}_0.distcp").symlink_to("/dev/full")
            yield draft

    patch(checkpoint_files, "whole_folder", full)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize(("ranks", "in_background"), [(1, False), (1, True), (2, True)])
def test_a_full_disk_keeps_the_last_checkpoint_and_is_named(train, monkeypatch, ranks, in_background):
    words = *GPT2, "train.parallel=fsdp", "train.save_steps=1"
    run = train(*words, ranks=ranks, stop_at=3)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as raised:  # noqa: PT012
        _fill_the_last_ranks_disk(0, ranks, in_background, patch.setattr)
        fill = functools.partial(_fill_the_last_ranks_disk, ranks=ranks, in_background=in_background)
        train(*words, ranks=ranks, before=fill)
    assert is_disk_full(raised.value)
    assert checkpoints(run) == ["step-0000002", "step-0000003"]
    train(*words, ranks=ranks)
    assert weights_of(run)
    assert_same_bits(run, train(*words, "name=undisturbed", ranks=ranks))
