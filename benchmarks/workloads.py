"""Who races on each workload, and for how long."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import tasks, training
from .contenders import ours
from .footprint import footprint
from .loops import episode_loop, segment_loop
from .peers import stable_baselines3, torchrl
from .timing import interleaved, race

MODES = {"eager": False, "compiled": True}


class Workload(NamedTuple):
    """Contenders by name, and the function that gives each of them `rounds` turns.

    A name is that of a mode or a peer, alone or as `name, settings`. Its fastest settings count.
    """

    title: str
    contenders: dict
    rounds: int = 21
    measure: Callable = race


def both_modes(task, label="", contender=ours, **settings):
    return {
        mode + label: partial(contender, task, compile=compile, **settings)
        for mode, compile in MODES.items()
    }


def plain_loops(task, loop=segment_loop):
    return {f"plain loop, {n} torch threads": partial(loop, task, n) for n in (1, 2)}


def against_a_loop(title, task, loop=segment_loop, **others):
    return Workload(title, both_modes(task) | plain_loops(task, loop) | others)


def own_loops(name, task):
    """A simulator's loops, in which it has two threads. An asynchronous one steps half its
    environments while the network runs for the other half."""
    together = task._replace(make_env=partial(task.make_env, n_threads=2))
    halves = task._replace(
        make_env=partial(task.make_env, n_threads=2, n_groups=2),
        n_envs=task.n_envs // 2,
        n_timesteps=2 * task.n_timesteps,
    )
    return {
        f"{name}'s loop, 1 torch thread": partial(segment_loop, together),
        f"{name}'s loop, 2 torch threads": partial(segment_loop, together, 2),
        f"{name}'s loop, asynchronous": partial(segment_loop, halves),
    }


def through_vector_envs(game, simulator, task):
    return Workload(f"{game} in {simulator}", both_modes(task) | own_loops(simulator, task), 11)


def starts(task):
    """Eager, and compiled with a cold and with a warm cache."""
    return {mode: partial(footprint, task, mode) for mode in ("eager", "cold", "warm")}


RACES = {
    "cartpole": Workload(
        "CartPole",
        both_modes(tasks.CARTPOLE)
        | plain_loops(tasks.CARTPOLE)
        | {
            "Stable-Baselines3": partial(stable_baselines3, tasks.CARTPOLE),
            "TorchRL, 2 workers": partial(torchrl, tasks.CARTPOLE),
            "TorchRL, in the caller": partial(torchrl, tasks.CARTPOLE, n_workers=0),
        },
    ),
    "short": against_a_loop(
        "5-step segments",
        tasks.SHORT,
        **both_modes(tasks.SHORT, ", 1 worker", n_workers=1),
        **both_modes(tasks.SHORT, ", in the caller", n_workers=0),
    ),
    "gru": against_a_loop("GRU agent", tasks.RECURRENT),
    "episodes": against_a_loop("Unequal episodes", tasks.EPISODES, episode_loop)._replace(
        rounds=11
    ),
    "native": against_a_loop("Native vector CartPole", tasks.NATIVE_CARTPOLE),
    "sleepy": Workload(
        "1 ms of sleep",
        both_modes(tasks.SLEEPY, n_workers=tasks.SLEEPY.n_envs)
        | {"AsyncVectorEnv loop": partial(segment_loop, tasks.ASYNC_SLEEPY)},
    ),
    "cheetah": against_a_loop(
        "HalfCheetah", tasks.CHEETAH, **own_loops("EnvPool", tasks.ENVPOOL_CHEETAH)
    ),
    "cheetah-envpool": through_vector_envs("HalfCheetah", "EnvPool", tasks.ENVPOOL_CHEETAH),
    "pong": against_a_loop("Pong", tasks.PONG, TorchRL=partial(torchrl, tasks.PONG))._replace(
        rounds=11
    ),
    "pong-ale": through_vector_envs("Pong", "ale-py", tasks.NATIVE_PONG),
    "pong-envpool": through_vector_envs("Pong", "EnvPool", tasks.ENVPOOL_PONG),
}
# For some of the races, what it costs to get to the first batch.
STARTS = {
    f"{race}-start": Workload(RACES[race].title, starts(task), 3, interleaved)
    for race, task in {"cartpole": "CARTPOLE", "cheetah": "CHEETAH", "pong": "PONG"}.items()
}
RUNS = {
    key: Workload("{} {}, {:,} steps".format(*run), training.contenders(run), 3, interleaved)
    for key, run in training.TRAININGS.items()
}
WORKLOADS = RUNS | RACES | STARTS
