"""Lesson 01: agents and batchers."""

from typing import Any

import torch

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor

from .assertions import Answer, CheckFailed, Trial, flags, floats, step


def balancer(answer: Answer) -> None:
    def actions(frame: torch.Tensor) -> Any:
        return step(answer(), {}, frame)[0]["action"]

    frame = floats(
        [[-1, 0, 0.1, 0.5], [-1, 0, 0.1, -0.5], [1, 0, -0.1, 0.5], [1, 0, -0.1, 0.05]],
    )
    trial = Trial(actions, frame=frame)
    trial.expect(
        [1, 0, 1, 0],
        [
            ([0, 1, 0, 1], "The sign is flipped: action 1 pushes right, under a pole going right."),
            ([1, 1, 0, 0], "This looks at the angle alone. Add the angular velocity, column 3."),
            ([1, 0, 1, 1], "This looks at the angular velocity alone. Add the angle, column 2."),
            ([0, 0, 1, 1], "These are the cart's columns. The pole's are 2 and 3."),
        ],
    )
    _expect_integers(trial.result)
    Trial(actions, frame=floats([[0, 1, 0.1, -0.11], [0, -1, -0.1, 0.11]])).expect(
        [0, 1], otherwise="Add columns 2 and 3 as they are: with no weights, and no other column."
    )
    Trial(actions, frame=floats([[0, 0, 0.125, -0.125]])).expect(
        [0], [([1], "A sum of exactly 0 is not positive, so the push goes left.")]
    )


def explore(answer: Answer) -> None:
    # Four groups of 2,000 rows. A group's rate of changed actions has a standard error near 0.01.
    epsilon = floats([0, 1, 0.4, 0.4]).repeat_interleave(2000)
    greedy = torch.tensor([0, 1]).repeat(4000)
    for _ in range(3):  # one random draw shared by all rows could pass once by chance
        action = Trial(answer, greedy=greedy, epsilon=epsilon).result
        if not isinstance(action, torch.Tensor) or action.shape != greedy.shape:
            raise CheckFailed("Return a tensor with one action per row, shaped like `greedy`.")
        _expect_integers(action)
        if action.min() < 0 or action.max() > 1:
            raise CheckFailed(f"The actions include {action.unique().tolist()}. Use only 0 and 1.")
        never, always, *sometimes = (action != greedy).view(4, -1).float().mean(1).tolist()
        if never > always + 0.2:
            raise CheckFailed("The test is inverted: epsilon is the chance of a random action.")
        if abs(always - never) < 0.1:
            raise CheckFailed(
                "Rows with epsilon 0 and with epsilon 1 behave alike. Each row has its own epsilon."
            )
        if always > 0.9:
            raise CheckFailed(
                "Exploring always picks the other action. A random action is the greedy one half "
                "of the time."
            )
        if action[epsilon == 1].unique().numel() == 1:
            raise CheckFailed("All rows that explore take the same action. Draw one for each row.")
        if all(share < 0.02 or share > 0.45 for share in sometimes):
            raise CheckFailed("All rows share one coin toss. Draw one random number for each row.")
        if never > 0 or abs(always - 0.5) > 0.05 or any(abs(s - 0.2) > 0.05 for s in sometimes):
            raise CheckFailed(
                f"With epsilon 0, 0.4 and 1, you change {never:.0%}, {sometimes[0]:.0%} and "
                f"{always:.0%} of the actions. A fair coin would change 0%, 20% and 50%."
            )
        ones = action[epsilon == 1].float().mean()
        if abs(ones - 0.5) > 0.05:
            raise CheckFailed(f"The coin is not fair: it gives action 1 {ones:.0%} of the time.")
        ones = action[4000:].float().mean()  # half of the greedy actions are 1 too
        if abs(ones - 0.5) > 0.05:
            raise CheckFailed(
                "One random number decides both whether to explore and what to do. A number that "
                "is below epsilon is small, so the coin is no longer fair. Call `rand` twice."
            )
    if not _collect_actions(answer, worker_seed=0).equal(_collect_actions(answer, worker_seed=1)):
        raise CheckFailed(
            "Some random numbers come from outside the episode's random stream, so its seed would "
            "not determine the episode. Draw them all with `rand`."
        )


def finished_returns(answer: Answer) -> None:
    def trial_with(reward: Any, total: Any, terminated: Any, truncated: Any) -> Trial:
        keys = {"_reward": floats(reward), "_episode_return": floats(total)}
        keys |= {"_terminated": flags(terminated), "_truncated": flags(truncated)}
        keys["_done"] = keys["_terminated"] | keys["_truncated"]
        return Trial(answer, segments=TemporalDictTensor(keys))

    trial_with(
        reward=[[1, 1, 1], [2, 2, 2]],
        total=[[11, 12, 1], [30, 2, 4]],
        terminated=[[0, 1, 0], [0, 0, 0]],
        truncated=[[0, 0, 0], [1, 0, 0]],
    ).expect(
        [12, 30],
        [
            ([3, 6], "This sums each row, but a row is not an episode."),
            ([2, 2], "This misses the rewards of earlier segments. Use the running total."),
            ([1, 4], "This is the last column, where the episodes are still running."),
            ([12], "An episode that a time limit ended is missing. It is finished too."),
        ],
    )
    trial_with(
        reward=[[-1.5, 2, 1], [1, 1, 1], [4, -4, 1]],
        total=[[-1.5, 2, 3], [5, 6, 7], [4, 0, 1]],
        terminated=[[1, 0, 1], [0, 0, 0], [0, 1, 0]],
        truncated=[[1, 0, 0], [0, 0, 0], [0, 0, 0]],
    ).expect(
        [-1.5, 3, 0],
        [
            ([-1.5, 3], "A return can be 0. Select with `_done`, whatever the numbers are."),
            ([3], "A return can be 0 or negative. Select with `_done`, whatever the numbers are."),
            ([3, 0], "An episode that both terminated and was truncated is missing."),
        ],
        otherwise="A row can hold the ends of several episodes, or of none. Select with `_done`.",
    )


def _collect_actions(explore: Answer, worker_seed: int) -> torch.Tensor:
    """The actions of the same 64 episodes, in a worker whose global generators have this seed."""

    class Explorer(Agent):
        def forward(
            self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
        ) -> tuple[dict[str, torch.Tensor], DictTensor]:
            greedy = torch.zeros(observation.n_elems(), dtype=torch.int64)
            return {"action": explore(greedy, agent_info["epsilon"])}, state

    with EpisodeBatcher(
        Explorer(), "batchers/TwoArms-v0", n_workers=0, seed=worker_seed
    ) as batcher:
        return batcher.collect(64, {"epsilon": 0.7}, seeds=range(64))["action"]


def _expect_integers(action: torch.Tensor) -> None:
    if action.is_floating_point() or action.dtype == torch.bool:
        raise CheckFailed(f"The actions are {action.dtype}. Make them integers, with .long().")


CHECKS = {
    "01.balancer": balancer,
    "01.explore": explore,
    "01.finished_returns": finished_returns,
}
