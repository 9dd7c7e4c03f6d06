"""Tests specific to the Ray back end, on a real cluster. `make test-ray` runs them."""

import os

import pytest

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from batchers.backends.ray import backend as ray_backend
from tests.helpers import Counter, Does, Versioned, counter, script

from .conftest import NODE

pytestmark = pytest.mark.ray


def test_a_lost_node_counts_towards_max_restarts(cluster):
    def node(self):
        import ray

        return [int(ray.get_runtime_context().get_node_id()[:5], 16), self.t]

    agent, settings = Versioned(500_000), {"n_envs": 2, "n_timesteps": 2, "max_restarts": 1}
    with SegmentBatcher(agent, counter(99, frame=node), backend="ray", **settings) as batcher:
        batcher.update(agent.holding(7))
        nodes, steps = batcher.collect()["frame"][:, 0].T.tolist()
        (doomed,) = cluster.worker_nodes
        lost = nodes.index(int(doomed.node_id[:5], 16))
        assert nodes[0] != nodes[1] and steps == [0, 0]

        cluster.remove_node(doomed, allow_graceful=False)
        spare = cluster.add_node(**NODE)
        with pytest.warns(RuntimeWarning, match=f"Restart 1 of 1.*worker {lost}.*lost"):
            batch = batcher.collect(timeout=200)
        assert batch["frame"][lost, 0].tolist() == [int(spare.node_id[:5], 16), 0]
        assert batch["frame"][1 - lost, 0].tolist() == [nodes[1 - lost], 2]
        assert (batch["ends"] == 7).all()

        cluster.remove_node(spare, allow_graceful=False)
        cluster.add_node(**NODE)
        with pytest.raises(WorkerError, match=r"(?s)was lost.*max_restarts=1 is used up"):
            batcher.collect(timeout=200)


def test_a_worker_without_resources_gives_a_warning_and_then_an_error(cluster, monkeypatch):
    monkeypatch.setattr(ray_backend, "PLACEMENT_WARNING", 0.5)
    monkeypatch.setattr(ray_backend, "PLACEMENT_LIMIT", 2.0)
    with (
        pytest.warns(RuntimeWarning, match="2 CPUs and 0 GPUs are free"),
        pytest.raises(WorkerError, match=r"workers \[0\].*'num_cpus': 3"),
    ):
        EpisodeBatcher(Does(), Counter, n_workers=1, n_threads=3, backend="ray")


def test_a_script_joins_by_address_and_sends_what_the_nodes_cannot_import(
    cluster, tmp_path, monkeypatch
):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/sizes.py").write_text("LENGTH = 5")
    (tmp_path / "hidden/mine.py").write_text(
        "import sizes\nfrom tests.helpers import Counter\n"
        "class Mine(Counter):\n    def on_reset(self): self.options['length'] = sizes.LENGTH"
    )
    code = """
        import shutil
        sys.path.append("hidden")
        from mine import Mine
        shutil.move("hidden", "elsewhere")
        class Ones(Agent):
            def forward(self, state, observation, agent_info):
                return {"action": torch.ones(observation.n_elems(), dtype=torch.int64)}, state
        batcher = EpisodeBatcher(Ones(), Mine, n_workers=1, backend="ray")
        print(batcher.collect(1)["action"].tolist())
        import ray
        ray.shutdown()
        try:
            batcher.collect(1)
        except WorkerError as error:
            print(error, ray.is_initialized())
    """
    monkeypatch.setitem(os.environ, "RAY_ADDRESS", cluster.address)
    with script(tmp_path, code) as process:
        out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    assert "[[1, 1, 1, 1, 1]]\nRay was shut down" in out and out.endswith("False\n")
