import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import DictTensor, EpisodeBatcher, NStep, SegmentBatcher, TemporalDictTensor
from tests.helpers import Counter, Does, close, spoiled, steps


def stream(endings):
    """One row whose step t pays t + 1 and ends as its letter says: T, X (a time limit) or a dot."""
    where = [[t for t, end in enumerate(endings) if end == kind] for kind in "TX"]
    t = torch.arange(len(endings))[None]
    starts = torch.tensor([[end != "." for end in "T" + endings[:-1]]])
    return steps((t[0] + 1).tolist(), *where) | {
        "frame": t,
        "_frame": t + 1,
        "episode_start": starts,
    }


def pushed(n_step, batches):
    parts = [n_step.push(batch) for batch in batches] + [n_step.flush()]
    return DictTensor.cat([part for part in parts if part.n_elems()])


def rows(transitions, *keys):
    return sorted(zip(*(transitions[key].tolist() for key in keys), strict=True))


@pytest.mark.parametrize(
    ("ending", "discounts"), [("T", [0.125, 0.125, 0, 0, 0]), ("X", [0.125] * 3 + [0.25, 0.5])]
)
def test_an_episode_by_hand(ending, discounts):
    transitions = NStep(3, 0.5).push(stream("...." + ending))
    assert transitions["frame"].tolist() == [0, 1, 2, 3, 4]
    assert transitions["_frame"].tolist() == [3, 4, 5, 5, 5]
    close(transitions["_reward"], [2.75, 4.5, 6.25, 6.5, 5])
    close(transitions["_discount"], discounts)


@given(st.text("....TX", min_size=1, max_size=14), st.integers(1, 6), st.sets(st.integers(1, 13)))
def test_each_start_comes_once_however_the_stream_is_cut(endings, n, cuts):
    expected = []
    for first in range(len(endings)):
        last = first
        while last - first + 1 < n and endings[last] == "." and last + 1 < len(endings):
            last += 1
        reward = sum(0.5 ** (t - first) * (t + 1) for t in range(first, last + 1))
        expected.append(
            (first, last + 1, reward, (endings[last] != "T") * 0.5 ** (last - first + 1))
        )
    edges = [0, *sorted(cut for cut in cuts if cut < len(endings)), len(endings)]
    pieces = [
        spoiled(TemporalDictTensor({k: v[:, a:b] for k, v in stream(endings).items()}), torch.nan)
        for a, b in itertools.pairwise(edges)
    ]
    assert (
        rows(pushed(NStep(n, 0.5), pieces), "frame", "_frame", "_reward", "_discount") == expected
    )


@pytest.mark.parametrize("autoreset", [True, False])
def test_rows_continue_their_own_environment(autoreset):
    lengths = [1, 7, 2, 5]
    with SegmentBatcher(Does(), Counter, n_envs=4, n_timesteps=2, autoreset=autoreset) as batcher:
        batcher.reset({"length": lengths}, {"length": lengths})
        batches = [batcher.collect() for _ in range(4)]
    batches = [
        b | {"length": b.info["agent_info/length"][:, None].expand_as(b.mask())} for b in batches
    ]
    transitions = pushed(NStep(3, 1.0), batches)
    (episode, t), (next_episode, next_t) = transitions["frame"].T, transitions["_frame"].T
    assert episode.equal(next_episode) and transitions["_reward"].equal(next_t - t)
    first = episode == 1
    assert next_t[first].equal((t + 3).minimum(transitions["length"])[first])
    starts = rows(transitions, "length", "frame")
    assert starts == rows(DictTensor.cat([b.valid_steps() for b in batches]), "length", "frame")


def test_whole_episodes_leave_nothing_pending():
    n_step = NStep(4, 0.9)
    with EpisodeBatcher(Does(), Counter, n_workers=0) as batcher:
        assert n_step.push(batcher.collect(3, env_info={"length": [1, 6, 4]})).n_elems() == 11
    assert n_step.flush().n_elems() == 0


@pytest.mark.parametrize("interruption", ["reset", "collect"])
def test_a_transition_never_reaches_across_a_reset_or_a_skipped_batch(interruption):
    with SegmentBatcher(Does(), lambda: Counter(99), n_envs=1, n_timesteps=2, n_workers=0) as b:
        first, _, second = b.collect(), getattr(b, interruption)(), b.collect()
    transitions = pushed(NStep(3, 0.5), [first, second])
    assert transitions["_frame"][:2].tolist() == [[1, 2], [1, 2]]
    assert transitions["_discount"].tolist() == [0.25, 0.5, 0.25, 0.5]


def test_bad_input():
    with pytest.raises(ValueError, match="n is 0"):
        NStep(0, 0.9)
    with pytest.raises(ValueError, match="gamma is 9"):
        NStep(1, 9)
    with pytest.raises(ValueError, match="needs a batcher's TemporalDictTensor"):
        NStep(1, 0.9).push(stream("..").valid_steps())
