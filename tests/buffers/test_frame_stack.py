import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchers import NStep, ReplayBuffer, SegmentBatcher
from batchers.agents import resume
from batchers.buffers import frame_stack as stacks
from tests.agents.probes import train
from tests.agents.test_resume import assert_same_run, interrupt_at, saved
from tests.helpers import ROOT, Counter, Does


class Noise(Counter):
    """Random images, of which some are blank, in episodes of 1 to `length` steps."""

    def __init__(self, length=30, shape=(6, 6)):
        super().__init__(length)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def on_reset(self):
        self.options["length"] = self.np_random.integers(self.defaults["length"]) + 1

    def frame(self):
        return self.observation_space.sample() * (self.np_random.random() > 0.1)


def transitions(n_batches, n=1, seed=0, padding="reset", length=30, make=None):
    def stacked():
        return gym.wrappers.FrameStackObservation(Noise(length), 4, padding_type=padding)

    n_step, sizes = NStep(n, 0.9), {"n_envs": 3, "n_timesteps": 1 + seed % 7}
    with SegmentBatcher(Does(), make or stacked, n_workers=0, seed=seed, **sizes) as batcher:
        return [n_step.push(batcher.collect()) for _ in range(n_batches)]


def stored_images(buffer):
    return sum(map(len, buffer.state_dict()["stacks"]["frame"]["blocks"].values()))


@settings(max_examples=25)
@given(
    st.integers(0, 99), st.integers(1, 6), st.sampled_from(["reset", "zero"]),
    st.sampled_from([1, 4, 30]), st.integers(1, 60), st.booleans(),
)  # fmt: skip
def test_samples_equal_those_of_a_plain_buffer(seed, n, padding, length, capacity, channels_last):
    def new(frame_stack):
        return ReplayBuffer(capacity, alpha=0.5, seed=seed, frame_stack=frame_stack)

    plain, buffer = new(None), new(4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "_BLOCK", 5 * 36)  # so that blocks are freed
        for i, items in enumerate(transitions(14, n, seed, padding, length)):
            if channels_last:
                items |= {key: items[key].movedim(1, -1) for key in ("frame", "_frame")}
            if i in (5, 10):  # from its own state, and from one with whole stacks
                state, buffer = (buffer if i == 5 else plain).state_dict(), new(4)
                buffer.load_state_dict(state)
            plain.add(items), buffer.add(items)
            assert not len(plain) or plain.sample(20) == buffer.sample(20)


@pytest.mark.parametrize("n", [1, 5])
def test_an_image_is_stored_once_and_freed_with_its_last_transition(monkeypatch, n):
    monkeypatch.setattr(stacks, "_BLOCK", 20 * 36)
    monkeypatch.setattr(stacks, "_RECENT", 50)
    buffer = ReplayBuffer(600, frame_stack=4)
    for items in transitions(120, n, seed=6):
        buffer.add(items)
    assert 500 < stored_images(buffer) < 750


def test_large_images_take_the_memory_of_one_per_item():
    screens = torch.randint(256, (608, 210, 160, 3), dtype=torch.uint8)  # as Atari's: 0.1 MB each
    frames = screens.unfold(0, 4, 1).movedim(-1, 1)
    buffer = ReplayBuffer(200, frame_stack=4)
    tracemalloc.start()
    try:
        for t in range(0, 600, 20):
            buffer.add({"frame": frames[t : t + 20], "_frame": frames[t + 1 : t + 21]})
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 20e6 < held < 30e6 and peak < 35e6


def test_images_that_recur_do_not_keep_old_blocks_alive(monkeypatch):
    monkeypatch.setattr(stacks, "_BLOCK", 50 * 16)
    buffer = ReplayBuffer(100, frame_stack=2)
    for t in range(50, 2000, 50):  # the first image of every earlier block comes again
        screens = torch.tensor([*range(0, t, 50), *range(t, t + 50)]).repeat(2, 1).T
        buffer.add({"frame": screens[:, None].expand(-1, 2, -1)})
    assert stored_images(buffer) <= 600


def test_images_whose_hashes_collide_are_distinguished(monkeypatch):
    monkeypatch.setattr(stacks, "hash", lambda _: 0, raising=False)
    plain, buffer = ReplayBuffer(50, seed=0), ReplayBuffer(50, seed=0, frame_stack=4)
    for items in transitions(5):
        plain.add(items), buffer.add(items)
    assert plain.sample(50) == buffer.sample(50)


def test_unstacked_frames_raise_and_nothing_is_stored():
    buffer = ReplayBuffer(99, frame_stack=4)
    with pytest.raises(ValueError, match=r'"frame" is not a stack.*FrameStackObservation'):
        buffer.add(*transitions(1, seed=6, make=lambda: Noise(shape=(4, 6, 6))))
    with pytest.raises(ValueError, match=r"frame_stack is 4.*\[3, 6, 6\]"):
        buffer.add(*transitions(1, make=lambda: Noise(shape=(3, 6, 6))))
    assert not len(buffer)


def test_the_stored_sample_opens():
    state = torch.load(ROOT / "tests/samples/buffer-v2.pt", weights_only=True)
    buffer = ReplayBuffer(4, frame_stack=3)
    buffer.load_state_dict(state)
    sample = buffer.sample(9)
    assert sample["frame"].squeeze().equal((sample["index"][:, None] + torch.arange(3)).byte())
    assert sample["_frame"].equal(sample["frame"] + 1)
    with pytest.raises(ValueError, match="frame_stack=3, and this one None"):
        ReplayBuffer(4).load_state_dict(state)


@pytest.mark.parametrize("recurrent", [False, True])
def test_dqn_finds_the_stack_resumes_exactly_and_notices_a_damaged_image(tmp_path, recurrent):
    options = {"wrappers": [["gymnasium.wrappers:FrameStackObservation", {"stack_size": 4}]]}
    options |= {"steps": 192, "updates_per_step": 0.05, "recurrent": recurrent}
    with pytest.raises(KeyboardInterrupt):
        train("dqn", Noise, interrupt_at(96), logdir=tmp_path / "a", **options)
    assert_same_run(resume(tmp_path / "a"), train("dqn", Noise, logdir=tmp_path / "b", **options))
    images = saved(tmp_path / "a")["buffer"]["stacks"]["frame"]["blocks"][0]
    data = bytearray((tmp_path / "a/last.pt").read_bytes())
    data[data.index(images[:9].numpy().tobytes())] ^= 1
    (tmp_path / "a/last.pt").write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        resume(tmp_path / "a", 300)


def test_large_checkpoints_are_spaced_out_and_evaluations_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr("batchers.agents.runs.saver._LARGE", 0)
    monkeypatch.setattr("batchers.agents.runs.saver._PAUSE", 1e9)
    seen = []
    options = {"steps": 144, "eval_every": 48, "eval_episodes": 1, "logdir": tmp_path}
    train("dqn", Counter, lambda *_: seen.append(saved(tmp_path)["step"]), **options)
    assert set(seen) == {0, 144} and (tmp_path / "metrics.csv").read_text().count("eval/ret") == 4
