"""`--cluster`, on one local Ray cluster that the tests share."""

import os
import pickle
from contextlib import closing
from pathlib import Path

import pandas as pd
import psutil
import pytest
from fakes import save_tiny_checkpoint

import veridical
from veridical import InputError
from veridical.engine.cluster.connection import ClusterOptions, connect_cluster
from veridical.engine.cluster.worker import ModelPayload, Worker
from veridical.engine.plan import make_plan
from veridical.engine.request import resolve_request

MODEL_SOURCE = """
import os, signal
from pathlib import Path
import veridical

@veridical.depth_model(output="disparity")
def crash_once(image):
    with open("calls", "a") as file:
        file.write(f"{os.getpid()}\\n")
    if len(Path("calls").read_text().split()) == 17 and Path("crash-enabled").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return image.mean(axis=2) ** 2

@veridical.depth_model(output="disparity")
def crash_always(image):
    os._exit(1)
"""


def get_ray_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("RAY_")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start a local cluster with its own cache, and check that it leaves no variable behind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(tmp_path_factory.mktemp("worker-cache")))
        # At Ray's default niceness, workers starve while other tests occupy the cores.
        patch.setenv("RAY_worker_niceness", "0")
        variables_before = get_ray_variables()
        with connect_cluster("local"):
            yield "local"
        assert get_ray_variables() == variables_before


@pytest.fixture(autouse=True)
def _write_models(tmp_path):
    (tmp_path / "models.py").write_text(MODEL_SOURCE)


def assert_same_results(first, second):
    assert first.finding_list == second.finding_list
    for name in (probe.name for probe in first.record.probes):
        pd.testing.assert_frame_equal(first.rows(name), second.rows(name))
        assert first.read_visualizations(name) == second.read_visualizations(name)


def get_start_arguments(plan):
    """Return the arguments of `Worker.start`, after a round trip through pickle."""
    (model,) = plan.models
    payload = ModelPayload.from_model(model.adapter, "cpu", plan.record.precision)
    return pickle.loads(pickle.dumps((payload, model.info, plan.probes, 0)))


def test_local_cluster_has_loopback_only_token_and_no_telemetry(cluster):
    hosts, command_lines, servers = [], [], []
    for process in psutil.Process().children(recursive=True):
        try:
            command_line = str(process.cmdline())
            if "gcs_server" in command_line or "raylet/raylet" in command_line:
                servers.append(process.environ())
            sockets = process.net_connections()
        except psutil.NoSuchProcess:
            continue
        command_lines.append(command_line)
        hosts += [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert len(hosts) >= 2
    assert {host.removeprefix("::ffff:") for host in hosts} <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in command_line for command_line in command_lines)
    settings = {(server["RAY_USAGE_STATS_ENABLED"], server["RAY_AUTH_MODE"]) for server in servers}
    assert settings == {("0", "token")}


def test_killed_worker_loses_and_duplicates_no_unit(cluster, photos, command):
    Path("crash-enabled").touch()
    arguments = ["audit", "models.py:crash_once", "--data", photos, "--out", "remote"]
    arguments += ["--cluster", cluster, "--set=cluster.workers=2", "--set=cluster.cpus=1"]
    exit_code, _, stderr = command(*arguments)
    assert (exit_code, stderr.count("A worker died")) == (0, 1)
    process_ids = Path("calls").read_text().split()
    assert len(set(process_ids)) >= 2
    assert 36 < len(process_ids) < 36 + 3 * 3 + 4 * 3  # The units in flight, and the examples.
    Path("crash-enabled").unlink()
    local_run = veridical.audit("models.py:crash_once", photos)
    assert_same_results(local_run, veridical.load_run("remote"))
    assert len(local_run.rows("collapse")) == 12


def test_all_probes_match_local_results(cluster):
    model = veridical.depth_model(lambda image: image[::8, ::8, 1] + 1.0, output="disparity")
    arguments = {"probes": "all", "limit": 1}
    options = {"cluster.workers": 1}
    remote_run = veridical.audit(model, **arguments, options=options, out="remote", cluster=cluster)
    assert_same_results(veridical.audit(model, **arguments, out="local"), remote_run)
    assert remote_run.record.models[0].passes.made > 33  # The passes of one image.
    assert remote_run.record.models[0].facts.cost


def test_unit_that_crashes_three_workers_is_a_failure(cluster, few_photos):
    run = veridical.audit("models.py:crash_always", few_photos, limit=1, cluster=cluster)
    assert list(run.rows("collapse")["failure"]) == ["crashed 3 workers"]


def test_unschedulable_worker_times_out(cluster, few_photos):
    options = {"cluster.cpus": 9999, "cluster.wait_seconds": 0.5}
    with pytest.raises(InputError, match=r"scheduled no worker with cluster\.cpus=9999"):
        veridical.audit("models.py:crash_once", few_photos, options=options, cluster=cluster)


def test_worker_loads_checkpoint_from_payload(few_photos, tmp_path):
    request = resolve_request(few_photos, "collapse", {}, 1)
    plan = make_plan(save_tiny_checkpoint(tmp_path / "tiny"), request, precision="fp32")
    with closing(Worker()) as worker:
        worker.start(*get_start_arguments(plan))
        (result,), passes = worker.measure(plan.units[0])
        assert (result.failure, passes.made) == (None, 3)
        assert worker.get_runtime_info().parameters


def test_worker_rejects_missing_data_and_changed_code(few_photos):
    plan = make_plan("models.py:crash_once", resolve_request(few_photos, "collapse", {}, None))
    start_arguments = get_start_arguments(plan)
    with closing(Worker()) as worker:
        worker.start(*start_arguments)
        plan.units[0].unit.image.file.unlink()
        with pytest.raises(InputError, match="missing on a worker"):
            worker.measure(plan.units[0])
    Path("models.py").write_text(MODEL_SOURCE + "# Edited")
    with pytest.raises(InputError, match="differs on a worker: its code"):
        Worker().start(*start_arguments)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([(8, 0), (8, 0), (0, 0)], {}, (2, 8, 0)),
        ([(8, 0), (16, 0)], {}, (3, 8, 0)),
        ([(8, 0), (8, 0)], {"workers": 4}, (4, 4, 0)),
        ([(4, 0), (64, 8), (32, 2)], {}, (10, 8, 1)),
        ([(16, 1)], {"gpus": 0.25}, (4, 4, 0.25)),
        ([(0, 0)], {"workers": 50, "gpus": 1, "cpus": 6}, (50, 6, 1)),
    ],
)
def test_worker_resources_follow_node_sizes(monkeypatch, nodes, options, expected):
    from veridical.engine.cluster.executor import Cluster

    records = [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in nodes]
    monkeypatch.setattr("ray.nodes", lambda: records)
    layout = Cluster.from_options(ClusterOptions(**options), "auto", "auto")
    assert (layout.worker_count, layout.cpus, layout.gpus) == expected
