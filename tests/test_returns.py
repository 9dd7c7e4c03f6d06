import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import TemporalDictTensor
from batchers.core.random_streams import GivenNoise
from batchers.returns import discounted_returns, gae, q_target, td_target, vtrace
from tests.helpers import close, spoiled, steps

VALUE, NEXT = torch.tensor([[1.0, 2, 3]]), torch.tensor([[2.0, 3, 4]])


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"terminated": [2]}, [2.16, 0.8, -2]),
        ({"terminated": [2], "truncated": [2]}, [2.16, 0.8, -2]),
        ({"truncated": [2]}, [2.889, 2.42, 1.6]),
        ({}, [2.889, 2.42, 1.6]),
    ],
)
def test_gae_by_hand(ending, expected):
    close(gae(steps([1, 1, 1], **ending), VALUE, NEXT, gamma=0.9, gae_lambda=0.5), [expected])


def test_the_discount_does_not_compound():
    close(discounted_returns(steps([1, 1, 1, 1], [3]), 0.9), [[3.439, 2.71, 1.9, 1]])


@pytest.mark.parametrize("later", [5.0, math.nan])
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1)])
def test_a_time_limit_keeps_the_bootstrap_and_the_next_episode_never_counts(ending, target, later):
    batch, tens = steps([1, later], **{ending: [0]}), torch.full((1, 2), 10.0)
    close(discounted_returns(batch, 0.9, next_value=tens)[0, 0], target)
    close(gae(batch, 0 * tens, tens, 0.9, 0.7)[0, 0], target)


def test_another_reward_and_no_gradient():
    reward = torch.tensor([[0.0, 0, 2]], requires_grad=True)
    returns = discounted_returns(steps([1, 1, 1]), 0.5, reward=reward)
    advantage = gae(steps([1, 1, 1]), VALUE, NEXT, 1, 0, reward=reward)
    assert returns.tolist() == [[0.5, 1, 2]] and advantage.tolist() == [[1, 1, 3]]
    assert not returns.requires_grad and not advantage.requires_grad
    assert discounted_returns(steps([1, 1]), 0.5, reward=torch.tensor([[1, 1]]))[0, 0] == 1.5


@given(st.lists(st.lists(st.sampled_from("..TX"), min_size=1, max_size=6), min_size=1, max_size=4))
def test_gae_at_lambda_1_is_the_return_minus_the_value_whatever_the_padding(endings):
    rows = []
    for ends in endings:
        where = [[t for t, end in enumerate(ends) if end == kind] for kind in "TX"]
        row, value = steps(torch.randn(len(ends)).tolist(), *where), torch.randn(1, len(ends) + 1)
        rows.append(row | {"value": value[:, :-1], "next": value[:, 1:]})
    batch = spoiled(TemporalDictTensor.cat(rows), math.nan)
    returns = discounted_returns(batch, 0.9, next_value=batch["next"])
    expected = torch.where(batch.mask(), returns - batch["value"], 0)
    close(gae(batch, batch["value"], batch["next"], 0.9, 1), expected)
    assert not returns[~batch.mask()].any()


def transitions(discount, legal=(0, 1, 1)):
    mask = torch.tensor([legal])
    return {"_reward": torch.ones(1), "_discount": torch.tensor([discount]), "_action_mask": mask}


@pytest.mark.parametrize(("discount", "plain", "double"), [(0.9, 5.5, 3.7), (0.0, 1, 1)])
def test_q_targets_by_hand_leave_out_the_illegal_action(discount, plain, double):
    online, target = torch.tensor([[9.0, 2, 1]]), torch.tensor([[8.0, 3, 5]], requires_grad=True)
    close(q_target(transitions(discount), target), [plain])
    close(q_target(transitions(discount), target, online), [double])
    assert not q_target(transitions(discount), target).requires_grad


def test_the_double_target_never_exceeds_the_plain_one_and_equals_it_for_one_network():
    many, (online, target) = {"_reward": 0, "_discount": torch.rand(99)}, torch.randn(2, 99, 4)
    assert (q_target(many, target, online) <= q_target(many, target)).all()
    assert q_target(many, target, target).equal(q_target(many, target))


def test_only_a_terminal_state_may_have_no_legal_action():
    assert q_target(transitions(0.0, [0, 0, 0]), torch.full((1, 3), -math.inf)) == 1
    assert td_target(transitions(0.0), torch.tensor([math.nan])) == 1
    with pytest.raises(ValueError, match="all false after a step that did not terminate"):
        q_target(transitions(0.9, [0, 0, 0]), torch.ones(1, 3))


def test_bad_input():
    with pytest.raises(ValueError, match=r"next_value has shape \[1, 1\].*squeeze"):
        td_target(transitions(0.9), torch.ones(1, 1))
    with pytest.raises(ValueError, match='no "_discount"'):
        td_target(steps([1]), torch.ones(1, 1))
    with pytest.raises(ValueError, match="one column per action"):
        q_target(transitions(0.9), torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"value has shape \[1, 3, 1\].*squeeze"):
        gae(steps([1, 1, 1]), VALUE[..., None], NEXT, 0.9, 0.5)
    with pytest.raises(ValueError, match="gamma is 99"):
        discounted_returns(steps([1]), 99)
    with pytest.raises(TypeError, match="whole batch"):
        discounted_returns(VALUE, 0.9)


@pytest.mark.parametrize(
    ("ending", "target", "advantage"),
    [
        # The ratios 0.5, 2, 1 give rho = 0.5, 1.5, 1 and c = 0.5, 0.8. The errors of one step are
        # 1.8, 1.7 and y, which is -2 or 1.6. So v - V is 0.9 + 0.45 x, x = 2.55 + 0.72 y, and y.
        ({"terminated": [2]}, [2.3995, 3.11, 1], [1.3995, -0.15, -2]),
        ({"truncated": [2]}, [3.5659, 5.702, 4.6], [2.5659, 4.71, 1.6]),
        ({"truncated": [0]}, [1.9, 5.702, 4.6], [0.9, 4.71, 1.6]),
    ],
)
def test_vtrace_by_hand(ending, target, advantage):
    value, log_ratio = torch.tensor([[1.0, 2, 3]]), torch.tensor([[0.5, 2, 1]]).log()
    batch = spoiled(
        steps([1, 1, 1], **ending) | {"v": value, "next": value + 1, "log": log_ratio}, torch.nan
    )
    found = vtrace(batch, batch["v"], batch["next"], batch["log"], 0.9, rho_bar=1.5, c_bar=0.8)
    close(found[0], [[*target, 0, 0]])
    close(found[1], [[*advantage, 0, 0]])


def test_on_policy_vtrace_is_gae_at_lambda_one():
    batch, value = steps([1, -2, 3, 0, 1], terminated=[1], truncated=[3]), torch.randn(1, 5)
    after = value.roll(-1, 1)
    target, advantage = vtrace(batch, value, after, torch.zeros(1, 5), 0.9)
    close(advantage, gae(batch, value, after, 0.9, 1.0))
    close(target, advantage + value)


@pytest.mark.parametrize("n_timesteps", [1, 2, 5, 16, 37])
def test_the_sums_of_a_compiled_graph_are_those_of_the_loop(n_timesteps):
    size = 20, n_timesteps
    ends = {key: torch.rand(size) < 0.05 for key in ("_terminated", "_truncated")}
    lengths = torch.randint(n_timesteps + 1, size[:1]).maximum(torch.arange(20) % 2 * n_timesteps)
    batch = TemporalDictTensor({"_reward": torch.randn(size), **ends}, lengths)
    batch["_reward"][~batch.mask()] = torch.nan
    with GivenNoise([]):  # as while compiling
        found = discounted_returns(batch, 0.9)
    close(found, discounted_returns(batch, 0.9))
