"""What a job declares of itself, and the launcher then uses: its figures, its result and its packages."""

import json
import sys
import venv

import pytest

from launcher.config.compose import compose_site
from launcher.environments.inspection import check_environment
from launcher.errors import RequestError

GOLF = """
    def run(job):
        job.describe_figure("valid_score", better="lower", label="Strokes")
        job.describe_figure("valid_putts", better="higher", label="Putts holed", is_share=True)
        job.event("eval", split="valid", step=1, score=70 + job.config.seed, putts=job.config.seed / 4)
        job.report(valid_loss=-job.config.seed)
"""

TABLE = """
    from pathlib import Path

    def check(preflight):
        preflight.result = preflight.settings.result
        preflight.packages += ["scikit-learn"]

    def run(job):
        before = Path(job.settings.source).read_text() if job.settings.source else ""
        (job.path / "table.csv").write_text(before + "row,")
"""

PLANNED = """
    from launcher.api import Estimate

    def check(preflight):
        preflight.packages += ["for-all-ways"]

    def plan(preflight, places):
        ways = {"plain": (2**50, ("for-plain",)), "lean": (1, ("for-lean",))}
        return [
            Estimate(place.name, way, {}, {}, peak, 1, 0, packages=packages)
            for way, (peak, packages) in ways.items()
            for place in places
        ]

    def run(job):
        pass
"""


def add_job(retorta, name, code, settings=""):
    retorta.write(f"jobs/{name}.py", code)
    retorta.write(f"conf/job/{name}.yaml", settings)


def test_a_jobs_word_on_its_figures_wins_over_their_names(retorta):
    add_job(retorta, "golf", GOLF)
    retorta("job=golf", "device=cpu", "name=s", "-m", "seed=2,1")
    best = json.loads(retorta("compare", "--json").stdout.splitlines()[0])
    assert (best["name"], best["by"]) == ("s-1", "valid_score")
    assert "Ranked by valid_putts, highest first." in retorta("compare", "--by", "valid_putts").stdout
    retorta("report", "s-0")
    page = (retorta.folder / "s-0.html").read_text()
    assert "<dt>Strokes</dt><dd><b>72</b>" in page
    assert "<dt>Putts holed</dt><dd><b>50.0%</b>" in page


def test_a_figure_is_better_either_lower_or_higher(retorta):
    add_job(retorta, "golf", GOLF.replace('"lower"', '"min"'))
    assert "give 'lower' or 'higher'" in retorta("job=golf", "device=cpu", expect=1).stdout


def test_a_later_run_is_given_the_declared_result(retorta):
    add_job(retorta, "table", TABLE, "result: table.csv\nsource: null\n")
    retorta("job=table", "device=cpu", "name=a")
    retorta("job=table", "device=cpu", "name=b", "job.source=run:a")
    assert (retorta.folder / "runs/b/table.csv").read_text() == "row,row,"
    assert {"scikit-learn", "torch"} <= json.loads(retorta("show", "b", "--json").stdout)["versions"].keys()

    (retorta.folder / "runs/a/table.csv").unlink()
    assert "a has no table.csv for job.source" in retorta.refuses("job=table", "job.source=run:a")
    assert "must name an entry" in retorta.refuses("job=table", "job.result=../table.csv")


def test_a_declared_package_is_found_by_its_name_for_pip_and_must_be_new_enough(tmp_path):
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(path for path in sys.path if "site-packages" in path))
    (site / "peft-0.1.dist-info").mkdir()
    (site / "peft-0.1.dist-info/METADATA").write_text("Name: peft\nVersion: 0.1\n")
    config = compose_site([f"env={tmp_path}"])
    check_environment(config, ["scikit-learn"])
    with pytest.raises(RequestError, match=r"lacks packages \(no\.such-one, peft [\d.]+ \(it has 0\.1\)\)"):
        check_environment(config, ["no.such-one", "peft"])


@pytest.mark.slurm
def test_the_environment_must_have_the_packages_of_the_job_and_of_the_chosen_way(cluster):
    add_job(cluster, "planned", PLANNED)
    venv.create(cluster.folder / "bare")
    said = cluster.refuses("+cluster=carbono", "job=planned", "device=cpu", "env=bare")
    assert "nvidia-ml-py for-all-ways for-lean`" in said
