"""Rounding errors, and the ties that they flip, are distinguished from real differences."""

import math

import numpy as np
import pytest
import torch

from batchers.compile.comparison import find_difference


def difference(found, eager):
    return find_difference({"y": np.asarray(found)}, lambda: {"y": eager()})


def test_a_flipped_tie_and_its_consequences_are_not_a_difference():
    q, table = torch.tensor([[1.0, 1.0000001, 0.0]] * 50), torch.tensor([10.0, 20.0, 30.0])
    assert difference([0, 1] * 25, lambda: (2 * q).argmax(1)) is None
    assert difference(np.float32([10, 20] * 25), lambda: table[(2 * q).argmax(1)]) is None
    assert difference([0, 1] * 24 + [0, 2], lambda: (2 * q).argmax(1)) == (
        "y", "2 in the graph, and 1 in PyTorch",
    )  # fmt: skip


def test_large_terms_that_cancel_may_be_summed_in_another_order():
    terms = torch.tensor([[1e7, 0.3, -1e7]])
    assert difference(np.float32([0.3]), lambda: (terms * 1)[:, :2].sum(1) + terms[:, 2]) is None


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([-math.pi], [math.pi]),
        ([-math.inf], [-20.0]),
        ([5.0], [math.inf]),
        ([math.nan], [1.0]),
        ([1.0], [math.nan]),
        ([-1e9, 0.51], [-1e9, 0.5]),  # a masked logit does not widen the tolerance of the others
        ([1.0, 1.0], [1.0]),
    ],
)
def test_a_real_difference_is_found(found, expected):
    assert difference(np.float32(expected), lambda: torch.tensor(expected) * 1) is None
    assert difference(np.float32(found), lambda: torch.tensor(expected) * 1)[0] == "y"


def test_a_second_try_leaves_views_weights_and_the_global_generator_alone():
    weight, state = torch.ones(2), torch.get_rng_state()

    def eager():
        y = weight.detach() * 1
        y[:1].add_(1)
        return y

    assert difference(np.float32([1, 1]), eager) == ("y", "1.0 in the graph, and 2.0 in PyTorch")
    assert weight.tolist() == [1, 1] and torch.get_rng_state().equal(state)
