from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.runs.folder import RunFolder
from launcher.runtime.tensorboard import write_event


def scalars(run_path):
    """As TensorBoard reads them, which verifies each record's checksums."""
    logs = EventAccumulator(str(run_path / "tensorboard")).Reload()
    return {tag: [(point.step, point.value) for point in logs.Scalars(tag)] for tag in logs.Tags()["scalars"]}


def test_tensorboard_reads_every_attempt_even_after_a_torn_record(tmp_path):
    run = RunFolder(tmp_path)
    write_event(run, "step", {"attempt": 1, "step": 1, "loss": 2.5, "note": "text", "huge": 1e300})
    write_event(run, "step", {"attempt": 1, "step": 2, "loss": 9.0})
    (first,) = tmp_path.glob("tensorboard/*")
    first.write_bytes(first.read_bytes()[:-7])
    write_event(run, "step", {"attempt": 2, "step": 70_000, "loss": 0.5})
    write_event(run, "eval", {"attempt": 2, "step": 0, "split": "validação", "loss": 3})
    write_event(run, "checkpoint", {"attempt": 2, "step": 3, "bytes": 1})
    assert scalars(tmp_path) == {"train/loss": [(1, 2.5), (70_000, 0.5)], "validação/loss": [(0, 3)]}


def test_a_run_writes_logs_only_if_asked(score):
    assert scalars(score("a", "tensorboard=true"))["valid/loss"] == [(1, 5), (2, 4), (3, 3), (4, 2)]
    assert not (score("b") / "tensorboard").exists()
