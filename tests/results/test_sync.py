"""`retorta sync`, to a real MLflow server on loopback and to W&B's offline folder."""

import json
import os
import socket
import struct
import sys

import pytest

from launcher.runs.folder import RunFolder
from support import serving, wait_until

pytestmark = pytest.mark.slow
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1"
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(*command, cwd=tmp_path_factory.mktemp("mlflow"), env=variables) as ask:
        yield ask.url


@pytest.fixture
def mlflow(retorta, server, request):
    """Send the runs, and give those of the test's own experiment, each with its curves."""
    from mlflow import MlflowClient

    client = MlflowClient(server)
    retorta.environment |= {"MLFLOW_TRACKING_URI": server, "no_proxy": "127.0.0.1"}

    def sync(*names):
        sync.said = retorta("sync", *names, "--to", "mlflow", "--project", request.node.name).stdout
        runs = client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
        for run in runs:
            histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
            run.curves = {key: sorted((own.step, own.value) for own in history) for key, history in histories.items()}
        return runs

    return sync


def offline_run(folder):
    """The records of the one run there. The file is a LevelDB log: pieces with a header each, in blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/run-*.wandb")
    data, place, pending, records = file.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        if (left := 2**15 - place % 2**15) < 7:
            place += left
            continue
        length, kind = struct.unpack_from("<HB", data, place + 4)
        pending, place = pending + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            records, pending = [*records, Record.FromString(pending)], b""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    return dict(
        id=next(record.run.run_id for record in records if record.HasField("run")),
        rows=[values(record.history.item) for record in records if record.HasField("history")],
        config=values(item for record in records for item in record.config.update),
        summary=values(item for record in records for item in record.summary.update),
    )


def test_mlflow_gets_settings_curves_and_results_once(judged, mlflow):
    judged("good", "close")
    first = {run.info.run_name: run for run in mlflow("good", "close")}
    good = first["good"]
    assert (good.info.status, good.data.params["job.right"], first["close"].data.params["train.lr"]) == (
        "FINISHED",
        "8",
        "0.001",
    )
    assert good.curves["train/loss"] == [(step, pytest.approx(6.033 - step)) for step in (1, 2, 3, 4)]
    assert good.curves["valid/loss"] == good.curves["train/loss"]
    figures = good.data.metrics
    assert figures["test_exact_match_low"] < figures["test_exact_match"] == 0.8 < figures["test_exact_match_high"]
    assert "good: sent 8 points" in mlflow.said

    again = {run.info.run_name: run for run in mlflow("good", "close")}
    assert {name: (run.info, run.curves) for name, run in again.items()} == {
        name: (run.info, run.curves) for name, run in first.items()
    }
    assert "good: sent 0 points" in mlflow.said


def test_a_live_run_is_brought_up_to_date_and_stays_one_run_through_its_attempts(retorta, mlflow):
    retorta.add_job()
    with retorta.start("job=count", "device=cpu", "name=a", "job.steps=1200", "job.pause=0.5"):
        wait_until(lambda: retorta.events("a", "step"))
        (live,) = mlflow("a")
        retorta("cancel", "a")
    (stopped,) = mlflow("a")
    RunFolder(retorta.folder / "runs/a").append_event("step", step=1, loss=9.0)  # as when a crash has it redone
    retorta.hurry("a")
    retorta("resume", "a", "mem=3G")
    (ended,) = mlflow("a")
    assert [run.info.status for run in (live, stopped, ended)] == ["RUNNING", "KILLED", "FINISHED"]
    assert ended.info.run_id == live.info.run_id
    assert 0 < len(live.curves["train/loss"]) < 1200
    assert ended.curves["train/loss"] == [(step, 1.0) for step in range(1, 1201)]
    assert (ended.data.tags["retorta.attempts"], ended.data.tags["now.mem"]) == ("2", "3G")


def test_a_later_run_of_the_same_name_is_another_and_odd_figures_and_secrets_do_no_harm(retorta, score, mlflow):
    score("a")
    mlflow("a")
    retorta("rm", "a", "--yes")
    run = RunFolder(score("a", "job.score=2"))
    run.append_event("baseline_eval", step=3, split="../é%", **{"f(x)": 1, "text": "no", "nothing": None})
    run.append_event("step", step=4, late=7)
    run.config_file.write_text(run.config_file.read_text().replace("plain", "hf_" + "a1B2" * 9))
    newer, older = mlflow("a")
    assert (older.data.metrics["valid_loss"], newer.data.metrics["valid_loss"]) == (2, 3)
    assert [curve for key, curve in newer.curves.items() if key.startswith("baseline_")] == [[(3, 1)]]
    assert newer.curves["train/late"] == [(4, 7)]
    assert newer.data.params["job.word"] == "[hidden]"


def test_mlflow_without_a_server_and_with_one_that_is_away(retorta, score):
    score("a")
    assert "sent 8 points to sqlite:" in retorta("sync", "--to", "mlflow").stdout
    assert (retorta.folder / "mlflow.db").is_file()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        retorta.environment["MLFLOW_TRACKING_URI"] = f"http://ana:segredo123@127.0.0.1:{closed.getsockname()[1]}"
        retorta.environment["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        said = retorta("sync", "--to", "mlflow", expect=2).stderr
    assert "check MLFLOW_TRACKING_URI" in said
    assert "segredo123" not in said


def test_wandb_offline_keeps_one_whole_copy_of_a_run(retorta, judged):
    judged("good")
    retorta.environment |= {"WANDB_MODE": "offline", "HOME": str(retorta.folder)}
    retorta("sync", "good", "--to", "wandb")
    first = offline_run(retorta.folder)
    RunFolder(retorta.folder / "runs/good").append_event("step", step=5, loss=1.0)
    sent = json.loads(retorta("sync", "good", "--to", "wandb", "--json").stdout)
    second = offline_run(retorta.folder)
    assert first["id"] == second["id"] == sent["id"]
    assert [row["step"] for row in second["rows"] if "train/loss" in row] == [1, 2, 3, 4, 5]
    assert [row["_step"] for row in second["rows"]] == list(range(9))
    assert second["config"]["job"]["right"] == 8
    assert (second["summary"]["test_exact_match"], second["summary"]["retorta.state"]) == (0.8, "completed")


def test_a_tracker_that_is_not_installed_is_named_with_its_command(retorta, score):
    score("a")
    code = "import sys; sys.modules['wandb'] = None; from launcher import cli; sys.exit(cli.main(sys.argv[1:]))"
    result = retorta.call(sys.executable, "-c", code, "sync", "a", "--to", "wandb")
    assert (result.returncode, "-m pip install wandb`" in result.stderr) == (2, True)
