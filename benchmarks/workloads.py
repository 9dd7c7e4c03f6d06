"""Who races on each workload, for how long, and the targets that the results are held to."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import tasks
from .contenders import ours
from .costs import measure_costs
from .footprint import footprint
from .loops import ceiling, episode_loop, sample_as_usual, segment_loop
from .peers import stable_baselines3, torchrl
from .timing import interleaved, race
from .training import train_ours, train_stable_baselines3

OURS = {
    "batchers": ours,
    "batchers, two in flight": partial(ours, max_pending=2),
    "batchers, in the caller": partial(ours, n_workers=0),
}


class Target(NamedTuple):
    """The rate of `ours`, over `scale` times that of the fastest contender called `peer`.

    A contender's name is `peer` alone, or `peer, settings`. Without a goal, it is for information.
    """

    peer: str
    goal: float | None
    ours: str = "batchers"
    scale: int = 1


class Workload(NamedTuple):
    """Contenders by name, and the function that gives each of them `rounds` turns."""

    title: str
    contenders: dict
    targets: tuple[Target, ...] = ()
    rounds: int = 41
    measure: Callable = race


def on(task, contenders):
    return {name: partial(contender, task) for name, contender in contenders.items()}


def against_a_loop(title, task, loop=segment_loop):
    return Workload(title, on(task, OURS | {"plain loop": loop}), (Target("plain loop", 1),))


def training(algorithm, goal):
    trainers = {"batchers": train_ours, "Stable-Baselines3": train_stable_baselines3}
    targets = (Target("Stable-Baselines3", goal),)
    title = f"{algorithm.upper()} training"
    return Workload(title, on(algorithm, trainers), targets, rounds=5, measure=interleaved)


def ale_loop(n_threads=1, n_groups=1):
    """ale-py emulates on two threads, and torch has `n_threads`."""
    make = partial(tasks.native_pong, n_threads=2, n_groups=n_groups)
    task = tasks.NATIVE_PONG._replace(make_env=make, n_envs=tasks.PONG.n_envs // n_groups)
    return partial(segment_loop, task._replace(n_timesteps=n_groups * task.n_timesteps), n_threads)


def sleepy(contender, n, **settings):
    return partial(contender, tasks.SLEEPY._replace(n_envs=n), n_workers=n, **settings)


CARTPOLE = OURS | {
    "batchers, threads": partial(ours, backend="thread"),
    "ceiling": ceiling,
    "SyncVectorEnv loop": segment_loop,
    "SyncVectorEnv loop, untuned": partial(segment_loop, sample=sample_as_usual),
    "Stable-Baselines3": stable_baselines3,
    "Stable-Baselines3, untuned": partial(stable_baselines3, tuned=False),
    "TorchRL, 2 workers": torchrl,
    "TorchRL, in the caller": partial(torchrl, n_workers=0),
}
PONG = {
    "batchers": ours,
    "batchers, threads": partial(ours, backend="thread"),
    "ceiling": ceiling,
    "TorchRL, 2 workers": torchrl,
}
NATIVE_PONG = {
    "batchers, VectorEnvs": partial(ours, tasks.NATIVE_PONG),
    "batchers, VectorEnvs and two in flight": partial(ours, tasks.NATIVE_PONG, max_pending=2),
    "batchers, VectorEnvs and threads": partial(ours, tasks.NATIVE_PONG, backend="thread"),
    "ale-py loop, 1 torch thread": ale_loop(),
    "ale-py loop, 2 torch threads": ale_loop(n_threads=2),
    "ale-py loop, asynchronous": ale_loop(n_groups=2),
}
NATIVE_CARTPOLE = OURS | {
    "batchers, threads": partial(ours, backend="thread"),
    "ceiling": ceiling,
    "plain loop, 1 torch thread": segment_loop,
    "plain loop, 2 torch threads": partial(segment_loop, n_threads=2),
}
WORKERS = (2, 4, 8, 16, 32)
SLEEPY = {
    "one worker": sleepy(ours, 1),
    **{f"batchers, {n} workers": sleepy(ours, n) for n in WORKERS},
    **{f"batchers, {n} threads": sleepy(ours, n, backend="thread") for n in (8, 32)},
    "ceiling, 32 processes": sleepy(ceiling, 32),
    "plain loop, 2 environments": partial(segment_loop, tasks.SLEEPY._replace(n_envs=2)),
}
FOOTPRINT = {"1 worker": partial(footprint, 1), "8 workers": partial(footprint, 8)}
SHARES = {
    "CartPole, 8 environments": tasks.CARTPOLE._replace(n_envs=8),
    "Pong, 4 environments": tasks.PONG._replace(n_envs=4),
    "1 ms of sleep, 1 environment": tasks.SLEEPY,
}

WORKLOADS = {
    "cartpole": Workload(
        "CartPole",
        on(tasks.CARTPOLE, CARTPOLE),
        (
            Target("ceiling", 0.7),
            Target("ceiling", 0.85, "batchers, two in flight"),
            Target("SyncVectorEnv loop", 2),
            Target("SyncVectorEnv loop, untuned", None),
            Target("Stable-Baselines3", 3.3),
            Target("Stable-Baselines3, untuned", None),
            Target("TorchRL", None),
        ),
    ),
    "pong": Workload(
        "Pong",
        on(tasks.PONG, PONG) | NATIVE_PONG,
        (
            Target("ceiling", 0.85),
            Target("TorchRL", 1.3),
            Target("ale-py loop", 1),
            Target("ale-py loop", None, "batchers, VectorEnvs"),
        ),
        rounds=21,
    ),
    "native": Workload(
        "Native vector CartPole",
        on(tasks.NATIVE_CARTPOLE, NATIVE_CARTPOLE),
        (Target("plain loop", 1.5),),
    ),
    "short": against_a_loop("Short segments", tasks.SHORT),
    "gru": against_a_loop("GRU agent", tasks.RECURRENT),
    "episodes": against_a_loop("Unequal episodes", tasks.EPISODES, episode_loop),
    "sleepy": Workload(
        "1 ms of sleep",
        SLEEPY,
        (
            *(Target("one worker", 0.85, f"batchers, {n} workers", scale=n) for n in WORKERS),
            Target("ceiling", None, "batchers, 32 workers"),
        ),
        rounds=15,
    ),
    "slow": Workload(
        "1.05 s of sleep",
        on(tasks.SLOW, {"batchers": ours, "plain loop": segment_loop}),
        (Target("plain loop", None),),
        rounds=3,
    ),
    "footprint": Workload("Footprint", FOOTPRINT, rounds=5, measure=interleaved),
    "costs": Workload("Costs", SHARES, rounds=5, measure=measure_costs),
    "a2c": training("a2c", 2),
    "ppo": training("ppo", 1.5),
}
