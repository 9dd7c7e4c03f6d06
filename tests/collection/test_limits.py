import psutil
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from batchers._utils import memory
from batchers.collection import batcher as batcher_module
from tests.helpers import Counter, Does, counter, linux, nothing_left, output_of, pids

MEMORY_ERROR = r"needs [\d,]+ bytes, but {} bytes are free\. .*"


def set_free_memory(monkeypatch, size):
    monkeypatch.setattr(memory, "free_memory", lambda: size)


def test_a_request_too_large_is_refused_at_once(monkeypatch):
    set_free_memory(monkeypatch, 10**6)
    with (
        nothing_left(),
        pytest.raises(MemoryError, match=MEMORY_ERROR.format("1,000,000") + "n_timesteps"),
    ):
        SegmentBatcher(Does(), Counter, n_envs=10, n_timesteps=10**4)
    with pytest.raises(MemoryError, match="fewer environments"):
        EpisodeBatcher(Does(), Counter, n_envs=10**12)
    with EpisodeBatcher(Does(), Counter, n_workers=0) as batcher:
        with pytest.raises(MemoryError, match="fewer episodes"):
            batcher.execute(10**12)
        assert batcher.collect(2).n_elems() == 2


def test_large_outputs_count_too():
    agent = Does(lambda *_: {"huge": torch.zeros(1, 1).expand(1, 10**8)})
    with pytest.raises(WorkerError, match=MEMORY_ERROR.format(".*") + "output less"):
        SegmentBatcher(agent, Counter, n_envs=1, n_timesteps=10**5).collect()


def test_a_batch_whose_padding_does_not_fit_is_kept(monkeypatch):
    with EpisodeBatcher(Does(), Counter, n_workers=0) as batcher:
        batcher.execute(1000, env_info={"length": [2000] + [1] * 999})
        set_free_memory(monkeypatch, 10**7)
        with pytest.raises(MemoryError, match="padded to 2,000 steps"):
            batcher.get()
        monkeypatch.undo()
        assert batcher.get().lengths.sum() == 2999


@linux
def test_under_a_real_memory_cap(tmp_path):
    code = """
        import resource
        size = psutil.Process().memory_info().vms + 400 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        image = np.zeros((1000, 1000), np.uint8)
        space = gym.spaces.Box(0, 255, image.shape, np.uint8)
        env = counter(10**9, observation_space=space, frame=lambda self: image)
        for collect in (
            lambda: SegmentBatcher(Does(), env, n_envs=2, n_timesteps=200, n_workers=0),
            lambda: EpisodeBatcher(Does(), env, n_workers=1).collect(1),
        ):
            try:
                collect()
            except (MemoryError, WorkerError) as error:
                print(str(error).splitlines()[0])
    """
    segments, endless = output_of(tmp_path, code).splitlines()
    assert "bytes are free" in segments and "bytes are free" in endless
    assert "max_episode_steps" in endless


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "")),
        (
            "4:memory:/a/b",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_containers_limit_is_seen(tmp_path, line, folder, files):
    group = f"sys/fs/cgroup/{folder}/"
    contents = {"proc/self/cgroup": line, group + files[0]: "1000", group + files[1]: "700"}
    for name, text in (
        contents | {group + "memory.stat": f"{files[2]}inactive_file 20\n{files[2]}active_file 30"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._linux_headroom(tmp_path)) == [350]


def test_an_episode_that_never_ends_reaches_the_limit(monkeypatch):
    monkeypatch.setattr(batcher_module, "EPISODE_LIMIT", 300)
    with pytest.raises(RuntimeError, match=r"not ended after 300 steps.*max_episode_steps"):
        EpisodeBatcher(Does(), counter(10**9), n_workers=0).collect(1)
    with EpisodeBatcher(Does(), counter(10**9), n_workers=0, max_episode_steps=900) as batcher:
        assert batcher.collect(1).lengths == 900


@pytest.mark.course
def test_memory_is_flat_over_100_000_episodes_and_then_an_endless_one():
    with SegmentBatcher(Does(), Counter, n_envs=20, n_timesteps=100) as batcher:
        processes = [psutil.Process(), *map(psutil.Process, pids(batcher))]

        def after(length, n_batches):
            batcher.reset(env_info={"length": length})
            for _ in range(n_batches):
                batcher.collect()
            return torch.tensor([process.memory_info().rss for process in processes])

        warm = after(1, 10)
        assert (after(1, 50) - warm).max() < 2**21 and (after(10**9, 50) - warm).max() < 2**21
