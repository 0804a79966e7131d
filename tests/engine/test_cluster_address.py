"""`--cluster ADDRESS`, on two nodes that the test starts on the loopback interface."""

import pandas as pd
import pytest

import veridical
from veridical.engine.cluster.connection import _restrict_to_loopback

pytestmark = pytest.mark.usefixtures("skip_report")

MODEL_SOURCE = """
import veridical

model = veridical.depth_model(lambda image: image.mean(axis=2) ** 2, output="disparity")
"""


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")
    from ray.cluster_utils import Cluster

    with _restrict_to_loopback():
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(include_dashboard=False, num_cpus=1, object_store_memory=10**8)
        yield cluster.address
        cluster.shutdown()


def test_two_nodes_match_local_results(address, few_photos, tmp_path):
    (tmp_path / "models.py").write_text(MODEL_SOURCE)
    remote = veridical.audit("models.py:model", few_photos, out="remote", cluster=address)
    local = veridical.audit("models.py:model", few_photos, out="local")
    assert remote.finding_list == local.finding_list
    pd.testing.assert_frame_equal(remote.rows("collapse"), local.rows("collapse"))
