"""The three training loops that all algorithms share. An algorithm supplies the learner."""

from pathlib import Path
from typing import Any

from batchers import EpisodeBatcher, SegmentBatcher, TemporalDictTensor

from ..networks.collectives import all_gather, gradient_weight
from .learner import BaseLearner
from .run import Run

_UPDATES_PER_ITERATION = 100  # of an offline run, which logs and saves between iterations


def train_on_policy(
    run: Run,
    learner_class: type[BaseLearner],
    n_envs: int,
    n_timesteps: int | None = None,
    *,
    n_episodes: int | None = None,
    max_pending: int = 1,
) -> Path:
    """Collect a batch, learn from it, and send the new weights to the workers. Returns the folder.

    Args:
        run: a `Run` that has not been entered yet.
        learner_class: the algorithm's learner, which is built from the run's config and task. The
            `learner` setting can replace it with a subclass.
        n_envs: the number of parallel environments.
        n_timesteps: the steps per environment in a batch of segments.
        n_episodes: the number of whole episodes in a batch, as an alternative to `n_timesteps`.
        max_pending: the number of requests for segments that are in flight. Above 1, the workers
            keep collecting while the learner trains, and the policy lag is `max_pending - 1`
            updates.
    """
    with run:
        learner = run.make_learner(learner_class)
        sizes = {"n_timesteps": n_timesteps, "max_pending": max_pending} if n_timesteps else {}
        kind: Any = SegmentBatcher if n_timesteps else EpisodeBatcher
        batcher = run.start(learner, kind, n_envs=n_envs, **sizes)

        def collect() -> TemporalDictTensor:
            agent_info = learner.agent_info(run.step)
            if n_timesteps:
                return run.next_in_flight(agent_info)
            return run.check(batcher.collect(n_episodes, agent_info))

        while run.remaining:
            batch = collect()
            # In a turn-based game, a batch has no rows while every move still awaits its outcome.
            while not batch.n_elems():
                batch = collect()
            local_steps = sum(batch.lengths.tolist())
            n_new = sum(all_gather(local_steps))  # summed over all ranks
            with gradient_weight(local_steps):
                learner.store(batch)
                metrics = learner.update(run.step + n_new, n_new)
            batcher.update(learner.actor.state_dict())  # sends the weights to the workers
            run.record(batch, **metrics)
    return run.folder


def train_off_policy(
    run: Run, learner_class: type[BaseLearner], n_envs: int, n_timesteps: int
) -> Path:
    """Store each batch of segments in the learner's replay buffer, and learn from that buffer.

    The workers collect the next batch while the learner takes the gradient steps that are due for
    the last one, so their policy lags by one round of those steps.

    Args:
        run: a `Run` that has not been entered yet.
        learner_class: as for `train_on_policy`.
        n_envs: the number of parallel environments.
        n_timesteps: the steps per environment in a batch.
    """
    with run:
        learner = run.make_learner(learner_class)
        batcher = run.start(learner, SegmentBatcher, n_envs=n_envs, n_timesteps=n_timesteps)
        while run.remaining:
            batcher.execute(learner.agent_info(run.step))  # returns at once; `get` waits
            metrics = learner.update(run.step, run.n_new)  # `n_new` is the previous batch's size
            batch = run.check(batcher.get())
            learner.store(batch)
            batcher.update(learner.actor.state_dict())  # sends the weights to the workers
            run.record(batch, **{**metrics, "policy_lag": 1})
    return run.folder


def train_offline(run: Run, learner_class: type[BaseLearner]) -> Path:
    """Pass a data set to the learner's `store`, and then take gradient steps on it.

    The run's `steps` count those gradient steps. The environment is played only to evaluate.

    Args:
        run: a `Run` that has not been entered yet.
        learner_class: as for `train_on_policy`. Its attribute `dataset` is a `Dataset`.
    """
    with run:
        learner: Any = run.make_learner(learner_class)
        for batch in learner.dataset.batches():
            learner.store(batch)
            run.report({"loaded": learner.dataset.fraction_read})
        run.start_offline(learner)
        while run.remaining:
            n_new = min(_UPDATES_PER_ITERATION, learner.config.steps - run.step)
            run.record_updates(n_new, **learner.update(run.step + n_new, n_new))
    return run.folder
