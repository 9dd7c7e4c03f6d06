"""Lesson 03: evaluating in parallel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor

from .assertions import Answer, CheckFailed, Trial, flags, floats


def choose_action(answer: Answer) -> None:
    # The likelier action is 1 in even rows and 0 in odd ones, with probability 0.75. What is added
    # to a row cancels in a softmax.
    logits = (floats([[0.25, 0.75], [0.75, 0.25]]).log() + floats([[1.85], [-1.15]])).repeat(
        2000, 1
    )
    likelier, stochastic = torch.tensor([1, 0]).repeat(2000), torch.arange(4000) < 2000
    action = Trial(answer, logits=logits, stochastic=stochastic).result
    if not isinstance(action, Tensor) or action.shape != (4000,) or action.dtype != torch.int64:
        raise CheckFailed("Return an int64 tensor with one action per row.")
    sampled, greedy = (action == likelier).view(2, -1).float().mean(1).tolist()
    if sampled == 1 and greedy < 1:
        raise CheckFailed("The two cases are swapped: `stochastic` rows are the ones that sample.")
    if sampled == 1:
        raise CheckFailed("Every row is greedy. A `stochastic` row must sample, or none explores.")
    if abs(greedy - 0.75) < 0.05:
        raise CheckFailed("Every row samples. Each row has its own flag: choose row by row.")
    if greedy < 1 or abs(sampled - 0.75) > 0.05:
        raise CheckFailed(
            f"For an action of probability 0.75, sampling rows take it {sampled:.0%} of the time "
            f"and greedy rows {greedy:.0%}. It should be 75% and 100%. A softmax turns logits "
            "into probabilities."
        )

    class Chooser(Agent):
        def forward(
            self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
        ) -> tuple[dict[str, Tensor], DictTensor]:
            return {"action": answer(logits[:2], flags([1, 0]))}, state

    with EpisodeBatcher(Chooser(), "batchers/TwoArms-v0", n_envs=2, n_workers=0) as batcher:
        try:
            batcher.collect(2)
        except ValueError as error:
            raise CheckFailed(
                f"This is right outside a batcher, but fails in one. {error}"
            ) from None


def mean_return(answer: Answer) -> None:
    keys = {
        "_reward": floats([[1, 2, 4], [3, 0, 0]]),
        "_episode_return": floats([[1, 3, 7], [3, 0, 0]]),
        "_done": flags([[0, 0, 1], [1, 0, 0]]),
    }
    per_step = "This is the mean reward per step. A return is the sum over an episode."
    Trial(answer, episodes=TemporalDictTensor(keys, lengths=[3, 1])).expect(
        (7 + 3) / 2,
        [
            (10 / 4, per_step),
            (10 / 6, per_step),
            (10, "This adds up all the episodes. Take their mean."),
            (7 / 2, "This reads running totals, or padding. Each episode counts once, at its end."),
            (2, "This is the mean length, which equals the return only if every reward is 1."),
        ],
    )
    keys = {
        "_reward": floats([[2, 0, -3.5], [-1, 1, 0], [-6, 0, 0]]),
        "_episode_return": floats([[2, 2, -1.5], [-1, 0, 0], [-6, 0, 0]]),
        "_done": flags([[0, 0, 1], [0, 1, 0], [1, 0, 0]]),
    }
    Trial(answer, episodes=TemporalDictTensor(keys, lengths=[3, 2, 1])).expect(
        (-1.5 + 0 - 6) / 3,
        [
            (2 / 3, "The largest running total is not the return: rewards can be negative."),
            (-7.5 / 2, "An episode whose return is 0 is left out. It counts too."),
        ],
    )


def poll(answer: Answer) -> None:
    agent = torch.nn.Linear(1, 1)
    busy = _Evaluator(None)
    if answer(busy, agent) is not None:
        raise CheckFailed("While the evaluation is still running, return None.")

    episodes = TemporalDictTensor({"_reward": floats([[1]])})
    ready = _Evaluator(episodes)
    result = answer(ready, agent)
    if not ready.taken:
        raise CheckFailed("The evaluator is never asked for its episodes. Call its `get`.")
    if ready.playing is None:
        raise CheckFailed("No new evaluation is started, so this one would be the last.")
    if ready.weights is None:
        raise CheckFailed("The evaluator never gets new weights: it would test the first for ever.")
    if ready.playing == "old weights":
        raise CheckFailed(
            "The order is wrong. A request plays the weights of the last `update` before it."
        )
    if result is not episodes:
        raise CheckFailed("The finished episodes are lost. Return them.")


class _Evaluator:
    """A mock `EpisodeBatcher` with one pending request, which records the calls that it gets."""

    def __init__(self, episodes: TemporalDictTensor | None) -> None:
        self._episodes, self.taken = episodes, False
        self.weights: Mapping[str, Tensor] | None = None
        self.playing: str | None = None

    def get(self, blocking: bool = True, timeout: float | None = None) -> TemporalDictTensor | None:
        if blocking and self._episodes is None:
            raise CheckFailed("This `get` waits for the evaluation, and training waits with it.")
        if self.taken:
            raise CheckFailed(
                "`get` is called twice, but gives a batch only once. Keep its result."
            )
        self.taken = self._episodes is not None
        return self._episodes

    def update(self, state_dict: Mapping[str, Tensor]) -> None:
        if not isinstance(state_dict, Mapping):
            raise CheckFailed("`update` takes the weights, `agent.state_dict()`, not the agent.")
        if self._episodes is None:
            raise CheckFailed(
                "Weights are sent while the evaluation is still running. Send them only when it "
                "has finished, so that `policy_version` counts evaluations."
            )
        self.weights = state_dict

    def reexecute(self) -> None:
        if not self.taken or self.playing:
            raise CheckFailed("A new evaluation is started while the last one is still pending.")
        self.playing = "old weights" if self.weights is None else "new weights"

    def execute(self, *arguments: Any, **keywords: Any) -> None:
        raise CheckFailed("Use `reexecute`, which repeats the request with all its settings.")


CHECKS = {
    "03.choose_action": choose_action,
    "03.mean_return": mean_return,
    "03.poll": poll,
}
