"""Trains an answer on a probe or on a real task, and reads what it has learned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..comparing import Answer, CheckFailed
from .limits import Env, limited
from .probes import Probe, ProbeEnv
from .reading import Learned, Reader, read_actor_critic, read_q_network, read_table

SEEDS = (0, 1, 2)  # the score gets the next after each run that falls short
_FIRST_TEST_SEED = 1_000_000


@dataclass(frozen=True)
class Task:
    """A real environment, and the mean return that the greedy policy must reach in it."""

    env_id: str
    gamma: float
    steps: int
    seconds: float  # of CPU time, for each run
    n_episodes: int
    pass_mark: float
    advice: str


class _Renumbered(gym.ActionWrapper[Any, Any, Any]):
    """A task with its actions in reverse order, so that a policy from elsewhere is of no use."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id, disable_env_checker=True))

    def action(self, action: int) -> int:
        assert isinstance(self.action_space, gym.spaces.Discrete)
        return int(self.action_space.n) - 1 - action


@dataclass(frozen=True)
class Assignment:
    """How to read an answer's result, the budget of one run on a probe, and the last stage."""

    read: Reader
    probe_steps: int
    probe_seconds: float
    task: Task
    probe_seed: int = 0

    @property
    def one_hot(self) -> bool:
        return self.read is not read_table

    @property
    def has_actor(self) -> bool:
        return self.read is read_actor_critic

    @property
    def has_target_network(self) -> bool:
        return self.read is read_q_network

    def probe(self, answer: Answer, probe: Probe) -> Learned:
        """What the answer learns about each of the probe's states."""
        make = partial(ProbeEnv, probe, self.one_hot)
        observations = list(map(make().show, range(len(probe.moves))))
        steps, seconds = self.probe_steps, self.probe_seconds
        with trained(answer, make, steps, probe.gamma, self.probe_seed, seconds) as result:
            return self.read(result, observations, len(probe.moves[0]))

    def mean_return(self, answer: Answer, seed: int) -> float:
        """Train on the task, and then play greedily in episodes of our own."""
        task = self.task
        make = partial(_Renumbered, task.env_id)
        with trained(answer, make, task.steps, task.gamma, seed, task.seconds) as result:
            envs: list[Any] = [make() for _ in range(task.n_episodes)]
            n_actions, total = int(envs[0].action_space.n), 0.0
            running = {env: env.reset(seed=_FIRST_TEST_SEED + i)[0] for i, env in enumerate(envs)}
            while running:
                learned = self.read(result, list(running.values()), n_actions)
                actions = np.argmax(learned.preferences, 1).tolist()
                for env, action in zip(list(running), actions, strict=True):
                    running[env], reward, terminated, truncated, _ = env.step(action)
                    total += float(reward)
                    if terminated or truncated:
                        del running[env]
        return total / task.n_episodes


def score(assignment: Assignment, answer: Answer) -> None:
    """The last stage. A sound algorithm has unlucky runs, so it gets more than one."""
    task, means = assignment.task, []
    for seed in SEEDS:
        mean = assignment.mean_return(answer, seed)
        print(f"Seed {seed}: a mean return of {mean:.3g}, where {task.pass_mark:g} passes.")
        if mean >= task.pass_mark:
            return
        means.append(f"{mean:.3g}")
    raise CheckFailed(
        f"The score is too low. On {task.env_id}, your greedy policy's mean returns were "
        f"{', '.join(means)}, and one run must reach {task.pass_mark:g}. If all the other stages "
        f"pass, look at your settings. {task.advice}"
    )


@contextmanager
def trained(
    answer: Answer, make: Callable[[], Env], steps: int, gamma: float, seed: int, seconds: float
) -> Iterator[Any]:
    """The answer's result. The clock runs on in the block, where its networks are called."""
    with limited(make, steps, seconds) as budget:
        result = answer(budget.make_env, steps, gamma, seed)
        if not budget.played():
            raise CheckFailed(
                f"It played hardly any of its {steps:,} steps. Play in the environment that "
                "`make_env()` returns, and go on after the first episode."
            )
        yield result
