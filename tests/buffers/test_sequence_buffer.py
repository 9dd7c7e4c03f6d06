import io

import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import EpisodeBatcher, SegmentBatcher, SequenceBuffer, TemporalDictTensor, replay
from batchers.agents.runs import Overlap
from batchers.buffers import frame_stack as stacks
from tests.buffers.test_frame_stack import Noise, stored_images
from tests.helpers import ROOT, Counter, Counting, Does


def episodes(*lengths):
    with EpisodeBatcher(Counting(), Counter, n_envs=1, n_workers=0, seed=0) as batcher:
        starts = {"start": 10.0 * torch.tensor(lengths)}
        return batcher.collect(len(lengths), starts, {"length": lengths})


def test_rows_of_any_length_come_back_whole_and_the_oldest_go_first():
    buffer = SequenceBuffer(3, seed=0)
    for lengths in [(1, 2), (5,), (3,)]:
        buffer.add(episodes(*lengths))
    rows = buffer.sample(40)
    assert len(buffer) == 3 and rows.n_timesteps() == 5
    assert {*zip(rows.info["index"].tolist(), rows.lengths.tolist(), strict=True)} == {
        (1, 2), (2, 5), (3, 3)
    }  # fmt: skip
    expected = (10 * rows.lengths[:, None] + torch.arange(5.0)) * rows.mask()
    assert rows["count"].equal(expected) and replay(Counting(), rows)["count"].equal(expected)


def prioritized():
    buffer = SequenceBuffer(4, 1.0, 0)
    buffer.add(episodes(1, 2))
    buffer.update_priorities(torch.tensor([0, 1]), torch.tensor([1.0, -3.0]))
    return buffer


def test_rows_are_drawn_by_priority():
    rows = prioritized().sample(400, beta=1)
    assert (rows.lengths == 2).sum() == 300
    assert rows.info["weight"][[0, -1]].tolist() == pytest.approx([1, 1 / 3], abs=1e-5)


def test_a_restored_buffer_gives_the_same_samples():
    first, file = prioritized(), io.BytesIO()
    torch.save(first.state_dict(), file)
    expected = first.sample(9)
    for source in (io.BytesIO(file.getvalue()), ROOT / "tests/samples/sequence-buffer-v1.pt"):
        second = SequenceBuffer(4, 1.0)
        second.load_state_dict(torch.load(source, weights_only=True))
        assert second.sample(9) == expected
        second.add(episodes(1))


@given(
    st.integers(1, 40), st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=6), max_size=12)
)
def test_min_steps_are_held_whatever_the_rows_lengths(min_steps, batches):
    buffer, added = SequenceBuffer(2, 0.5, 0, min_steps=min_steps), []
    for lengths in batches:
        number = torch.arange(len(added), len(added) + len(lengths))
        buffer.add(TemporalDictTensor({"x": number[:, None].expand(-1, 5)}, lengths))
        added += lengths
        state, buffer = buffer.state_dict(), SequenceBuffer(2, 0.5, min_steps=min_steps)
        buffer.load_state_dict(state)
        rows = buffer.sample(400)
        assert set(rows["x"][:, 0].tolist()) == set(range(len(added))[-len(buffer) :])
        assert rows.info["index"].equal(rows["x"][:, 0])
        assert sum(added[-len(buffer) :]) >= min(min_steps, sum(added))
        assert buffer.capacity <= max(2, min_steps * 9 // 8)


def test_rows_share_the_images_of_stacked_frames_and_samples_stay_the_same(monkeypatch):
    def stacked():
        return gym.wrappers.FrameStackObservation(Noise(), 4)

    monkeypatch.setattr(stacks, "_BLOCK", 10 * 36)
    plain, buffer = SequenceBuffer(30, 0.5, 0), SequenceBuffer(30, 0.5, 0, frame_stack=4)
    overlap = Overlap()
    with SegmentBatcher(Does(), stacked, n_envs=3, n_timesteps=8, n_workers=0, seed=0) as batcher:
        for i in range(30):
            rows = overlap.push(batcher.collect()).time_slice(0, 16 if i > 3 else 9)
            if i % 7 == 6:
                state, buffer = buffer.state_dict(), SequenceBuffer(30, 0.5, frame_stack=4)
                buffer.load_state_dict(state)
            plain.add(rows), buffer.add(rows)
            assert not len(plain) or plain.sample(9) == buffer.sample(9)
        assert 200 < stored_images(buffer) < 500  # for 30 * 16 steps that show 8 images each
        buffer.load_state_dict(plain.state_dict())  # not deduplicated, and it stays that way
        plain.add(rows), buffer.add(rows)
        assert plain.sample(9) == buffer.sample(9)


def test_a_sequence_buffer_of_format_3_opens():
    buffer = SequenceBuffer(1, min_steps=4, frame_stack=2)
    sample = ROOT / "tests/samples/sequence-buffer-v3.pt"
    buffer.load_state_dict(torch.load(sample, weights_only=True))
    rows = buffer.sample(9)
    first = 3 * rows.info["index"][:, None, None] + torch.tensor([[0, 1], [1, 2]])
    assert buffer.capacity == 2 and rows["frame"].squeeze().equal(first.byte())


def test_transitions_are_refused():
    with pytest.raises(TypeError, match="ReplayBuffer"):
        SequenceBuffer(4).add(episodes(2).valid_steps())


def test_overlap_joins_rows_of_any_length_and_cuts_at_a_break():
    overlap = Overlap()
    with SegmentBatcher(Counting(), lambda: Counter(9), n_envs=2, n_timesteps=2, n_workers=0) as b:
        first, second, third = b.collect(), b.collect(), b.reset() or b.collect()
    assert not overlap.push(first).n_elems()
    rows = overlap.push(TemporalDictTensor(second, [2, 1], second.info))
    assert rows["count"].tolist() == [[0, 1, 2, 3], [0, 1, 2, 0]] and not rows["_truncated"].any()
    assert not overlap.push(third[:0]).n_elems()
    rows = overlap.push(third[1:])
    assert replay(Counting(), rows)["count"].tolist() == [[2, 0, 1, 0]]
    assert rows["_truncated"].tolist() == [[True, False, False, False]]
    assert overlap.push(third[:1])["count"].tolist() == [[2, 3, 0, 1]]  # it has waited
