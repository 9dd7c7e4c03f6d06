import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import ReplayBuffer
from batchers.buffers.sum_tree import SumTree
from tests.helpers import ROOT, close, steps


def holding(priorities, capacity=None, alpha=0.5):
    """Item i is {"x": i}, and has the i-th priority."""
    buffer = ReplayBuffer(capacity or len(priorities), alpha=alpha, seed=0)
    buffer.add({"x": torch.arange(len(priorities))})
    buffer.update_priorities(torch.arange(len(priorities)), torch.tensor(priorities).float())
    return buffer


def frequencies(buffer, n=20_000):
    return buffer.sample(n)["x"].bincount() / n


@pytest.mark.parametrize("capacity", [4, 5, 33, 1100])
def test_priorities_by_hand(capacity):
    buffer = holding([1, -2, 3, 4], capacity)
    close(frequencies(buffer), [0.1627, 0.2301, 0.2818, 0.3254], 2e-4)  # sampling is stratified
    sample = buffer.sample(50, beta=0.4)
    close(sample["weight"], torch.tensor([1, 0.8706, 0.8027, 0.7579])[sample["x"]], 1e-4)


def test_at_beta_1_the_weights_undo_the_priorities():
    sample = holding([1, 2, 3, 4]).sample(20_000, beta=1)
    close(sample["x"].bincount(sample["weight"]) / 20_000, [0.1627] * 4, 2e-4)


def test_alpha_0_is_uniform_with_weights_of_1():
    buffer = holding([1, 2, 3, 400], capacity=9, alpha=0)
    close(frequencies(buffer), [0.25] * 4, 0.01)
    assert buffer.sample(9, beta=0.7)["weight"].tolist() == [1] * 9


def test_a_new_item_gets_the_largest_priority_so_far():
    buffer = holding([1, 6], capacity=3, alpha=1)
    buffer.update_priorities(torch.tensor([1]), torch.tensor([3.0]))
    buffer.add({"x": torch.tensor([2])})
    close(frequencies(buffer), [0.1, 0.3, 0.6], 2e-4)


def test_updating_an_overwritten_item_does_not_affect_its_replacement():
    buffer = holding([1, 1], alpha=1)
    buffer.add({"x": torch.tensor([2])})
    buffer.update_priorities(torch.tensor([0, 1]), torch.tensor([1000.0, 3]))
    close(frequencies(buffer), [0, 0.75, 0.25], 2e-4)


@given(st.integers(1, 70), st.lists(st.integers(0, 90), max_size=5), st.sampled_from([0, 0.6]))
def test_it_holds_exactly_the_newest_items(capacity, sizes, alpha):
    buffer, added = ReplayBuffer(capacity, alpha=alpha, seed=0), 0
    for size in [1, *sizes]:
        buffer.add({"x": torch.arange(added, added := added + size)})
        sample = buffer.sample(3000)
        assert set(sample["x"].tolist()) == set(range(max(0, added - capacity), added))
        assert sample["index"].equal(sample["x"]) and len(buffer) == min(added, capacity)


@given(st.lists(st.floats(1e-12, 1e12), min_size=1, max_size=80), st.integers(0, 2000))
def test_the_tree_never_finds_an_empty_leaf(masses, spare):
    tree = SumTree(len(masses) + spare)
    tree.set(np.arange(len(masses)), np.array(masses))
    assert tree.total == pytest.approx(math.fsum(masses)) and tree.minimum == min(masses)
    assert tree.find(np.array([0, 1, 1 + 1e-9]) * tree.total).max() < len(masses)


def test_the_trees_depth_grows_with_the_logarithm_of_its_size():
    assert [len(SumTree(32**k)._sums) for k in (1, 2, 3, 4)] == [2, 3, 4, 5]


def test_bytes_stay_bytes_and_items_are_copies():
    items = {"frame": torch.full((1, 4, 84, 84), 255).byte(), "big": torch.tensor([2**40 + 1])}
    buffer = ReplayBuffer(3)
    buffer.add(items)
    items["frame"].zero_()
    buffer.sample(1)["frame"].zero_()
    sample = buffer.sample(1)
    assert sample["frame"].dtype == torch.uint8 and sample["frame"].min() == 255
    assert sample["big"].item() == 2**40 + 1
    assert buffer.state_dict()["items"]["frame"].nbytes == 4 * 84 * 84


@pytest.mark.parametrize("alpha", [0, 0.5])
@pytest.mark.parametrize("capacity", [3, 50])
def test_a_restored_buffer_gives_the_same_samples(alpha, capacity):
    file, before = io.BytesIO(), torch.get_rng_state()
    buffer, copy = holding([1, 2, 3, 9, 4], capacity, alpha), ReplayBuffer(capacity, alpha=alpha)
    torch.save(buffer.state_dict(), file)
    copy.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (buffer, copy):
        each.add({"x": torch.tensor([5])})
    torch.testing.assert_close(dict(copy.sample(40)), dict(buffer.sample(40)), rtol=0, atol=0)
    assert torch.get_rng_state().equal(before)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 30), st.integers(0, 30))
def test_a_larger_buffer_loads_the_state_of_a_smaller_one(capacity, extra, before, after):
    """Item i has the priority i + 1, which its weight shows."""
    smaller = holding(range(1, before + 1), capacity, alpha=1)
    buffer, copy = (ReplayBuffer(capacity + extra, alpha=1) for _ in range(2))
    buffer.load_state_dict(smaller.state_dict())
    buffer.update_priorities(torch.arange(before), torch.arange(1.0, before + 1))
    buffer.add({"x": (new := torch.arange(before, before + after))})
    buffer.update_priorities(new, new + 1.0)
    copy.load_state_dict(buffer.state_dict())
    held = range(max(0, before - capacity), before + after)[-capacity - extra :]
    sample = buffer.sample(3000)
    assert set(sample["x"].tolist()) == set(held) and sample["index"].equal(sample["x"])
    close(sample["weight"], (held[0] + 1) / (sample["x"] + 1), 1e-4)
    assert len(buffer) == len(held) and copy.sample(3000) == sample


def test_a_buffer_of_format_3_opens():
    buffer = ReplayBuffer(6, alpha=0.5)
    buffer.load_state_dict(torch.load(ROOT / "tests/samples/buffer-v3.pt", weights_only=True))
    close(frequencies(buffer), [0, 0.1627, 0.2301, 0.2818, 0.3254], 2e-4)
    assert (sample := buffer.sample(9))["index"].equal(sample["x"])


def test_a_buffer_of_format_1_opens():
    buffer = ReplayBuffer(5, alpha=0.5)
    buffer.load_state_dict(torch.load(ROOT / "tests/samples/buffer-v1.pt", weights_only=True))
    close(frequencies(buffer), [0.1627, 0.2301, 0.2818, 0.3254], 2e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.update_priorities(torch.tensor([0]), torch.tensor([math.nan])), "holds nan"),
        (lambda b: b.update_priorities(torch.tensor([0]), torch.tensor([math.inf])), "holds inf"),
        (lambda b: b.update_priorities(torch.tensor([0]), torch.tensor(1.0)), "before any mean"),
        (lambda b: b.update_priorities(torch.tensor([2]), torch.ones(1)), "from this buffer"),
        (lambda b: b.add({"x": torch.ones(1)}), "same keys, shapes and dtypes"),
        (lambda b: b.add(steps([1, 1])), "padding would be stored"),
        (lambda b: b.sample(1, beta=2), "beta is 2"),
        (lambda b: b.load_state_dict(b.state_dict() | {"version": 4}), "Upgrade batchers"),
        (lambda b: b.load_state_dict(holding([1, 1, 1]).state_dict()), "capacity=2"),
        (lambda b: ReplayBuffer(2).sample(1), "is empty"),
        (lambda b: ReplayBuffer(2).add({"weight": torch.ones(1)}), "Rename it"),
        (lambda b: ReplayBuffer(10**12).add({"x": torch.ones(1, 99)}), "Lower its capacity"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    buffer = holding([1, 9])
    with pytest.raises((ValueError, TypeError, RuntimeError, MemoryError), match=message):
        call(buffer)
    close(frequencies(buffer), [0.25, 0.75], 2e-4)
