"""Lesson 10: actors and a learner."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .assertions import Answer, CheckFailed, Trial, floats, matches


def policy_loss(answer: Answer) -> None:
    gain = floats(2, requires_grad=True)
    trial = Trial(
        answer,
        policy=lambda frame: gain * frame,
        critic=lambda frame, action: (frame + 3 * action).squeeze(-1),
        frame=floats([[-1.5], [4.5]]),
        stored_action=floats([[0], [1]]),
    )
    stored = "This values the stored action, which no gradient can change. Ask the policy for one."
    trial.expect(
        -(-10.5 + 31.5) / 2,
        [
            (10.5, "The sign is flipped: the policy would look for the worst action."),
            (-21, "This is a sum, which grows with the batch. Take the mean."),
            ([10.5, -31.5], "This is one loss per transition. Take their mean."),
            (-(-1.5 + 7.5) / 2, stored),
            ((-1.5 + 7.5) / 2, stored),
            (-(-7.5 + 22.5) / 2, "The critic's arguments are swapped: the frame comes first."),
        ],
        note="Here the policy gives 2 * frame, and the critic frame + 3 * action.",
    )
    if isinstance(trial.result, Tensor) and trial.result.requires_grad:
        trial.result.backward()
    if not matches(gain.grad, -3 * (-1.5 + 4.5) / 2):
        raise CheckFailed(
            "No gradient reaches the policy. It has to pass through the critic and the action, so "
            "detach neither."
        )


def follow(answer: Answer) -> None:
    def numbers(layer: nn.Linear) -> Tensor:
        return floats([layer.weight.item(), layer.bias.item()])

    def followed(old: Tensor, new: Tensor, tau: float) -> Tensor:
        target, network = nn.Linear(1, 1), nn.Linear(1, 1)
        for layer, (weight, bias) in [(target, old), (network, new)]:
            layer.load_state_dict({"weight": weight.view(1, 1), "bias": bias.view(1)})
        with torch.no_grad():
            answer(nn.Sequential(target), nn.Sequential(network), tau)
        if not numbers(network).equal(new):
            raise CheckFailed("`network` has changed. Only `target` may move.")
        return numbers(target)

    note = "The two numbers are the weight and the bias of an nn.Linear(1, 1)."
    Trial(followed, target=floats([10, -20]), network=floats([20, 0]), tau=0.1).expect(
        [11, -18],
        [
            (
                [10, -20],
                "`target` has not changed. `w = ...` only gives the name a new tensor: write into "
                "the old one, with `w.copy_(...)` or `w += ...`.",
            ),
            ([19, -2], "Tau and 1 - tau are swapped, so the target hardly lags at all."),
            ([20, 0], "This copies the network. Move only a fraction tau of the way."),
            ([12, -20], "The old weight is not shrunk by 1 - tau, so it would grow without end."),
            ([11, -20], "Only the first parameter moves. Go through all of them."),
        ],
        note=note,
    )
    Trial(followed, target=floats([0.5, 2]), network=floats([-1.5, 4]), tau=0.25).expect(
        [0, 2.5], [([0.3, 2.2], "The fraction is always 0.1. Use `tau`.")], note=note
    )


def overlap(answer: Answer) -> None:
    agent, batcher = nn.Module(), _Batcher()
    rounds = torch.tensor(0)  # stands for the weights
    agent.register_buffer("rounds", rounds)
    learned = []

    def learn(batch: object) -> None:
        if not batcher.pending:
            raise CheckFailed("The actors are idle during `learn`. Call `execute` before it.")
        learned.append(batch)
        rounds.add_(1)

    for _ in range(3):
        answer(batcher, agent, learn)
        if not batcher.pending:
            raise CheckFailed("No request is under way when your round ends.")
    if learned != ["batch 0", "batch 1", "batch 2"]:
        raise CheckFailed("Call `learn` once per round, with the batch that `get` returns.")
    if batcher.played_with == [0, 0, 0, 0]:
        raise CheckFailed("The actors never get new weights. Call `update`.")
    if batcher.played_with != [0, 0, 1, 2]:
        raise CheckFailed(
            "The actors' weights are a round older than they need be. Call `update` after `learn`."
        )


class _Batcher:
    """A mock batcher with one pending request, which records each request's weights."""

    def __init__(self) -> None:
        self.pending, self.played_with, self._weights = True, [0], 0

    def execute(self) -> None:
        if self.pending:
            raise CheckFailed("A request is still under way. Call `get` before `execute`.")
        self.pending = True
        self.played_with.append(self._weights)

    def get(self, blocking: bool = True) -> str:
        if not blocking:
            raise CheckFailed("Wait for the batch: the learner has nothing to do without it.")
        if not self.pending:
            raise CheckFailed("`get` is called twice for one request.")
        self.pending = False
        return f"batch {len(self.played_with) - 1}"

    def collect(self) -> None:
        raise CheckFailed("`collect` waits for the request that it makes. Use `get` and `execute`.")

    def update(self, state_dict: Any) -> None:
        if not isinstance(state_dict, Mapping):
            raise CheckFailed("Give `update` the weights, `agent.state_dict()`, not the agent.")
        self._weights = int(state_dict["rounds"])


CHECKS = {
    "10.policy_loss": policy_loss,
    "10.follow": follow,
    "10.overlap": overlap,
}
