import pytest

from tests.helpers import eventually, nothing_left

from .isolation import isolation_problems

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200 * 2**20}


@pytest.fixture(scope="session")
def ray_nodes():
    """A real Ray with two nodes of one CPU, so that two workers are on different nodes."""
    if reasons := isolation_problems():
        pytest.fail(f"Not starting Ray, since {'; '.join(reasons)}. Run `make test-ray`.")
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    nodes.add_node(**NODE)
    ray.init(address=nodes.address)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture
def cluster(ray_nodes):
    """The Ray cluster of `ray_nodes`. The test fails if it leaves an actor behind."""
    import ray

    yield ray_nodes
    assert eventually(lambda: ray.available_resources().get("CPU") == 2)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.compiled)])
def mode(request):
    return {"compile": request.param == "compiled"}


@pytest.fixture(params=["caller", "process", "thread", pytest.param("ray", marks=pytest.mark.ray)])
def backend(request, mode):
    """The arguments that choose a back end. The test fails if it leaves anything behind."""
    if request.param == "ray":
        request.getfixturevalue("cluster")
        yield {"backend": "ray"} | mode
    else:
        with nothing_left():
            yield mode | (
                {"n_workers": 0} if request.param == "caller" else {"backend": request.param}
            )
