"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy.

An episode that has missed its goal has still achieved other goals. So each of its transitions is
stored again, as if its goal had been one that the episode achieved at that step or later.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchers import DictTensor, TemporalDictTensor, flatten_space

from ..settings.config import seed_for
from .task import Task

ACHIEVED, DESIRED = "frame/achieved_goal", "frame/desired_goal"
# An episode is relabelled once it has this many steps waiting, in case it never ends.
MAX_WAITING = 1000
_MIN_MISMATCHES = 16  # fewer may be exceptions, such as a penalty for a crash


class Hindsight:
    """Adds `config.hindsight` relabelled copies of each transition, once its episode has ended.

    It keeps an environment of its own, for `compute_reward` and `compute_terminated`.
    """

    def __init__(self, config: Any, task: Task) -> None:
        self._config, self._name, self._info_keys = config, task.name, task.info_keys
        _require_goals(task)
        self._env = task.single_env()
        weakref.finalize(self, self._env.close)
        if not self._env.has_wrapper_attr("compute_reward"):
            raise ValueError(
                f"hindsight needs the reward for other goals, but {task.name} has no method "
                "compute_reward(achieved_goal, desired_goal, info). Add it, or leave hindsight out."
            )
        self._rng = np.random.default_rng(seed_for(config, "hindsight"))
        self._waiting = DictTensor()  # the transitions of running episodes, with their "env_index"
        self._matches = self._mismatches = 0  # between `compute_reward` and rewards other than 0

    def extend(
        self, transitions: DictTensor, batch: TemporalDictTensor
    ) -> tuple[DictTensor, TemporalDictTensor]:
        """Add relabelled data to a `batch` of segments, and to its one-step `transitions` `[N]`.

        Returns:
            The transitions to store, and the batch to normalise observations by. That has each row
            a second time, with its achieved goals as the desired ones. Otherwise a goal that hardly
            varies would have so small a standard deviation that every other one would be clipped.
        """
        self._check_rewards(transitions)
        env_index = batch.info["env_index"].repeat_interleave(batch.lengths)
        steps = transitions | {"env_index": env_index}
        if self._waiting.n_elems():
            steps = DictTensor.cat([self._waiting, steps])
            steps = steps[steps["env_index"].argsort(stable=True)]
        last, is_ready = _episode_ends(steps)
        self._waiting = steps[~is_ready]
        now = is_ready.nonzero()[:, 0].repeat_interleave(self._config.hindsight)
        future = torch.from_numpy(self._rng.integers(now.numpy(), last[now].numpy() + 1))
        relabelled = self._with_goals(steps[now].select(transitions), steps[f"_{ACHIEVED}"][future])
        achieved = batch | {DESIRED: batch[f"_{ACHIEVED}"].to(batch[DESIRED].dtype)}
        return DictTensor.cat([transitions, relabelled]), TemporalDictTensor.cat([batch, achieved])

    def state_dict(self) -> dict[str, Any]:
        """The waiting transitions, and the state of the random generator."""
        return {
            "waiting": dict(self._waiting),
            "random": self._rng.bit_generator.state,
            "counts": [self._matches, self._mismatches],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._waiting = DictTensor(state["waiting"]).clone()
        self._rng.bit_generator.state = state["random"]
        self._matches, self._mismatches = state["counts"]

    def _with_goals(self, steps: DictTensor, goal: Tensor) -> DictTensor:
        """`steps` `[N]` with another `goal` each, and with the outcomes that follow from it."""
        goal = goal.to(steps[DESIRED].dtype)
        steps = steps | {DESIRED: goal, f"_{DESIRED}": goal}
        reward = self._compute("compute_reward", steps)
        outcome = {"_reward": self._config.rewards({"_reward": reward})}
        if self._env.has_wrapper_attr("compute_terminated"):
            outcome["_terminated"] = self._compute("compute_terminated", steps).bool()
            outcome["_discount"] = self._config.gamma * (~outcome["_terminated"]).float()
        if "_last_reward" in steps:  # the user's network also observes the rewards
            before = self._compute("compute_reward", steps, prefix="")
            outcome |= {"reward": before * ~steps["episode_start"], "_last_reward": reward}
        return steps | outcome

    def _compute(self, method: str, steps: DictTensor, prefix: str = "_") -> Tensor:
        """The results `[N]` of the environment's `method` for the observation after each step.

        It is called for one step at a time, as the environment itself calls it, because many such
        methods give a wrong result for a batch.
        """
        compute = self._env.get_wrapper_attr(method)
        names = [key.removesuffix("?") for key in self._info_keys]
        keys = [prefix + ACHIEVED, DESIRED, *(prefix + name for name in names)]
        rows = zip(*(steps[key].numpy().copy() for key in keys), strict=True)
        try:
            results = [compute(a, d, dict(zip(names, info, strict=True))) for a, d, *info in rows]
        except KeyError as error:
            raise ValueError(
                f"{method} of {self._name} reads {error} from its info dict, which has only the "
                f"run's info_keys here. Add --info-keys {error.args[0]}."
            ) from error
        return torch.tensor([np.asarray(each).item() for each in results], dtype=torch.float32)

    def _check_rewards(self, steps: DictTensor) -> None:
        """Raise if the real rewards mostly differ from those of `compute_reward`."""
        real = steps["_reward"]
        computed = self._config.rewards({"_reward": self._compute("compute_reward", steps)})
        differs = ~torch.isclose(real, computed, rtol=1e-3, atol=1e-5)
        self._matches += int((~differs & (real != 0)).sum())
        self._mismatches += int(differs.sum())
        if differs.any() and self._mismatches > max(self._matches, _MIN_MISMATCHES):
            raise ValueError(
                f"A step of {self._name} paid {real[differs][0]:g} where compute_reward gives "
                f"{computed[differs][0]:g}, and most rewards differ too. Relabelled goals would be "
                "rewarded by another rule than real ones. Give a wrapper that changes rewards or "
                "goals a compute_reward of its own, and add it to wrappers."
            )


def _require_goals(task: Task) -> None:
    if task.is_vector or task.n_players:
        raise ValueError(
            f"hindsight calls the compute_reward of a single environment, but {task.name} is a "
            "vector environment or a game. Give a single environment, or leave hindsight out."
        )
    parts = flatten_space(task.spaces[0], "frame")
    if not {ACHIEVED, DESIRED} <= parts.keys() or parts[ACHIEVED].shape != parts[DESIRED].shape:
        raise ValueError(
            'hindsight needs a Dict observation whose "achieved_goal" and "desired_goal" are '
            f"arrays of one shape, and a method compute_reward. {task.name} has {task.spaces[0]}. "
            "Add them, or leave hindsight out."
        )


def _episode_ends(steps: DictTensor) -> tuple[Tensor, Tensor]:
    """Find the episodes in `steps` `[N]`, which are sorted by environment and then by time.

    Returns:
        For each step, the index of its episode's last step so far, and whether that episode is
        ready to be relabelled.
    """
    is_newest = steps["env_index"].roll(-1) != steps["env_index"]
    is_newest[-1] = True
    # An episode may also be abandoned, as when a run resumes with new episodes.
    is_abandoned = steps["episode_start"].roll(-1) & ~is_newest
    has_ended = steps["_terminated"] | steps["_truncated"] | is_abandoned
    lasts = (has_ended | is_newest).nonzero()[:, 0]
    lengths = lasts.diff(prepend=torch.tensor([-1]))
    is_ready = has_ended[lasts] | (lengths >= MAX_WAITING)
    return lasts.repeat_interleave(lengths), is_ready.repeat_interleave(lengths)
