from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(run_path):
    """As TensorBoard reads them, which verifies each record's checksums."""
    logs = EventAccumulator(str(run_path / "tensorboard")).Reload()
    return {tag: [(point.step, point.value) for point in logs.Scalars(tag)] for tag in logs.Tags()["scalars"]}


TWO_ATTEMPTS = """
    def run(job):
        if not job.recall("began"):
            job.remember("began", True)
            job.event("step", step=1, loss=2.5, note="text", huge=1e300, diverged=float("nan"))
            job.event("step", step=2, loss=9.0)
            raise RuntimeError("after which the worker leaves at once")
        job.event("step", step=70_000, loss=0.5)
        job.event("eval", step=0, split="validação", loss=3)
        job.event("checkpoint", step=3, bytes=1)
"""


def test_tensorboard_reads_every_attempt_even_after_a_torn_record(retorta):
    retorta.write("jobs/twice.py", TWO_ATTEMPTS)
    retorta.write("conf/job/twice.yaml", "")
    retorta("job=twice", "device=cpu", "name=a", "tensorboard=true", expect=1)
    run = retorta.folder / "runs/a"
    assert scalars(run) == {"train/loss": [(1, 2.5), (2, 9)]}
    (first,) = run.glob("tensorboard/*")
    first.write_bytes(first.read_bytes()[:-7])
    retorta("resume", "a")
    assert scalars(run) == {"train/loss": [(1, 2.5), (70_000, 0.5)], "validação/loss": [(0, 3)]}


def test_a_run_writes_logs_only_if_asked(score):
    assert scalars(score("a", "tensorboard=true"))["valid/loss"] == [(1, 5), (2, 4), (3, 3), (4, 2)]
    assert not (score("b") / "tensorboard").exists()
