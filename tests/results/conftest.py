import functools
import shutil

import pytest
from selenium import webdriver

from judged_runs import Shelf
from support import missing

# It tells what a training job tells, in a fraction of a second.
SCORING_JOB = """
    import time

    from launcher.api import JobError, Stopped

    def run(job):
        settings, score = job.settings, job.settings.score
        job.checkpoints_dir.joinpath("state").write_bytes(bytes(4096))
        for folder in ("tokens/t", f"teachers/for-{job.path.name}"):
            (job.cache_dir / folder).mkdir(parents=True, exist_ok=True)
            (job.cache_dir / folder / "rows").write_bytes(bytes(2048))
        job.event("teacher_cache", folder=str(job.cache_dir / folder))
        job.event("tokens", split="valid", examples=10, truncated=0, dropped=0)
        for step in range(1, 5):
            job.event("step", step=step, loss=score + 4 - step, tokens_per_s=100.0 * step, host_peak_bytes=2**30)
            job.event("eval", split="valid", step=step, loss=score + 5 - step, accuracy=score / 10)
        job.event("sample", prompt=settings.word, answer=settings.word, teacher_answer=settings.word, expected="sim")
        while settings.end == "never" and not job.stop_requested:
            time.sleep(0.05)
        if job.stop_requested:
            raise Stopped
        if settings.end == "badly":
            raise JobError(f"No good: {settings.word}")
        if settings.end == "well":
            with job.saving_model() as folder:
                (folder / "weights").write_text("the result")
"""


@pytest.fixture
def score(retorta):
    """Make a run whose final validation loss is `job.score` + 1."""
    retorta.write("jobs/score.py", SCORING_JOB)
    retorta.write("conf/job/score.yaml", "score: 1.0\nword: plain\nend: well\n")

    def run(name, *words):
        retorta("job=score", "device=cpu", f"name={name}", *words, expect=int("job.end=badly" in words))
        return retorta.folder / "runs" / name

    return run


@pytest.fixture(scope="session")
def _shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("judged"))


@pytest.fixture
def judged(retorta, _shelf):
    """Give the test its own copies of the runs of these names, from `judged_runs.RUNS`."""
    return functools.partial(_shelf.copy, retorta)


@pytest.fixture(scope="module")
def chromium():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        missing("Chromium is not installed: on Debian, `apt-get install chromium chromium-driver` gets it")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser
