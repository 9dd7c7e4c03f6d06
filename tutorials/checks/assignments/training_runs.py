"""Trains an answer on a probe or on a real task, and reads what it has learned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..assertions import Answer, CheckFailed
from .answer_outputs import Learned, Reader, read_actor_critic, read_q_network, read_table
from .limits import Env, limited
from .probes import Probe, ProbeEnv

SEEDS = (0, 1, 2)  # the score stage tries these in turn, until one run passes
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


class _ReversedActions(gym.ActionWrapper[Any, Any, Any]):
    """A task with its actions in reverse order, so that a pretrained policy is of no use."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id, disable_env_checker=True))

    def action(self, action: int) -> int:
        assert isinstance(self.action_space, gym.spaces.Discrete)
        return int(self.action_space.n) - 1 - action


@dataclass(frozen=True)
class Assignment:
    """An assignment's settings: its result reader, its budget per probe, and its final task."""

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
        observations = list(map(make().observe, range(len(probe.transitions))))
        steps, seconds = self.probe_steps, self.probe_seconds
        with train_answer(answer, make, steps, probe.gamma, self.probe_seed, seconds) as result:
            return self.read(result, observations, len(probe.transitions[0]))

    def mean_return(self, answer: Answer, seed: int) -> float:
        """Train on the task, and then evaluate the greedy policy on new episodes."""
        task = self.task
        make = partial(_ReversedActions, task.env_id)
        with train_answer(answer, make, task.steps, task.gamma, seed, task.seconds) as result:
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
    """The last stage. A correct algorithm can have an unlucky run, so it gets several seeds."""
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
def train_answer(
    answer: Answer, make: Callable[[], Env], steps: int, gamma: float, seed: int, seconds: float
) -> Iterator[Any]:
    """Run the answer and yield its result. The time limit also covers the `with` block."""
    with limited(make, steps, seconds) as budget:
        result = answer(budget.make_env, steps, gamma, seed)
        if not budget.played():
            raise CheckFailed(
                f"It played hardly any of its {steps:,} steps. Play in the environment that "
                "`make_env()` returns, and go on after the first episode."
            )
        yield result
