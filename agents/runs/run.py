"""The bookkeeping of a training run: counting steps, checkpoints, resuming and stopping."""

import contextlib
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from torch import Tensor

from batchers import EpisodeBatcher, Logger, SegmentBatcher, TemporalDictTensor

from ..networks.collectives import all_gather, all_gather_state, n_ranks, rank
from ..settings.config import TrainingConfig, require_within_limits, seed_for
from ..settings.names import algorithm_name, name_of, resolve
from .building import AnyLearner, make_learner, user_learner_class
from .callbacks import Callbacks, WaitingBatcher
from .checkpoints import storable
from .compiling import Compiling
from .distributed import device_of_rank, process_group
from .folder import create_run, last_checkpoint, load_state, locked, write_config
from .global_rng import generator_states, let_others_draw, seeded, set_generator_states
from .in_flight import InFlight
from .learner import BaseLearner
from .learner_state import LearnerState
from .metrics import Metrics, OnLog, Progress
from .monitoring import Monitor, isolated_callback
from .nan_checks import require_learnable
from .periodic_evaluation import PeriodicEvaluation
from .provenance import code_digest, write_record
from .rendering import render_episodes
from .saver import Saver
from .signals import DeferredSignals
from .task import Task
from .team_learner import TeamLearner
from .warm_start import initialize, read_initial

AnyBatcher = TypeVar("AnyBatcher", SegmentBatcher, EpisodeBatcher)

_LOG_POINTS = 500  # how many times a run logs its training metrics, at most


class Run:
    """Manages one training run. Pass it to a loop, such as `train_on_policy`.

    To write your own loop, enter it as a context manager, and call `make_learner` and `start`. In
    each iteration, `check` the batch, learn, send the weights to the batcher, and call `record`.

    Inside the block, the global random number generators are seeded. Nothing is written before
    `start`, and evaluation cannot change what training does. Under `torchrun` every rank has a
    `Run`, and rank 0 writes the run folder.

    Args:
        config: the run's settings.
        progress: a callback that gets the step and the latest returns, about once a second or more
            often.
        resume: whether to resume the run in `config.logdir`.
        on_log: a callback that gets the step, each logged row of metrics, and the agent. It can
            return `False` to end the run.

    Attributes:
        task: makes the environment and the user's networks.
        step: the environment steps recorded so far, or the gradient steps of an offline run.
        n_new: how many of them the last iteration added.
    """

    def __init__(
        self,
        config: TrainingConfig,
        progress: Progress | None = None,
        resume: bool = False,
        on_log: OnLog | None = None,
    ) -> None:
        if resume and config.logdir is None:
            raise ValueError("resume is true, but logdir is None. Set logdir to the run's folder.")
        if not resume:
            require_within_limits(config)
        # The module that made this run may be a user's copy of an algorithm, which names the run.
        self._loop_globals = inspect.stack(0)[1].frame.f_globals
        self.step = self.n_new = 0
        self._config, self._resume, self._reporters = config, resume, (progress, on_log)
        self._learner_class: type | None = None  # set by `make_learner`
        self._folder = Path(config.logdir or "")
        self._monitor: Monitor | None = None
        self._batcher: SegmentBatcher | EpisodeBatcher | None = None  # an offline run has none
        self._in_flight: InFlight | None = None
        self._restored: dict[str, Any] = {}  # the checkpoint to resume from, until `start`
        self._started = self._ended = False
        self._can_save = False  # a checkpoint is consistent only between iterations

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(process_group(self._config))
            stack.enter_context(seeded(self._config))
            if self._resume:
                if rank() == 0:  # lock before reading: another process may still be writing
                    stack.enter_context(locked(self._folder))
                all_gather(None)  # a barrier: the other ranks wait for the lock
                self._restored = last_checkpoint(self._folder, self._config)
            source = None if self._restored else self._config.init_from
            self._initial = read_initial(source) if source else {}
            # Networks from `init_from` must be built with the encoders of their own release.
            inherited = {k: v for k, v in self._initial.items() if k in ("agent", "encoder_format")}
            self.task = Task(self._config, self._restored or inherited)
            if difference := self.task.difference(self._restored):
                raise ValueError(f"{difference} Register it as it was, or start a new run.")
            self._resources = stack.pop_all()
        return self

    @property
    def folder(self) -> Path:
        """The run folder. It is known once `start` has been called."""
        return self._monitor.logger.logdir if self._monitor else self._folder

    @property
    def remaining(self) -> float:
        """The fraction of the run that remains, from 1 down to 0."""
        return 0.0 if self._ended else self._config.fraction_remaining(self.step)

    def make_learner(self, learner_class: type[AnyLearner]) -> AnyLearner:
        """Make a `learner_class`, or the subclass of it that the `learner` setting names."""
        self._learner_class = learner_class
        return make_learner(learner_class, self._config, self.task)

    def start(self, learner: BaseLearner, kind: type[AnyBatcher], **settings: Any) -> AnyBatcher:
        """Begin or resume the run. Returns a batcher of this `kind`, which runs `learner.actor`.

        `settings` are additional arguments for the batcher, beyond those that `TrainingConfig`
        determines. Under `torchrun`, `n_envs` is divided among the ranks.
        """
        rank_state = self._prepare(learner, settings)
        seed_label = f"training {rank()}" if rank() else "training"
        settings = self._batcher_settings(seed_label) | settings
        if "n_envs" in settings:
            settings["n_envs"] = len(range(rank(), settings["n_envs"], n_ranks()))
        env = self.task.env(training=True)
        if self.task.conventions.logs_success:
            env = self.task.env_with_success(training=True)
            settings["info_keys"] = [*settings["info_keys"], *self.task.success_keys]
        batcher = kind(learner.actor, env, **settings)
        self._batcher = self._resources.enter_context(batcher)
        if isinstance(batcher, SegmentBatcher):
            self._in_flight = InFlight(batcher, settings.get("max_pending", 1), self.check)
            if "in_flight" in rank_state:
                self._in_flight.load_state_dict(rank_state["in_flight"])
        if "batcher" in rank_state:
            batcher.load_state_dict(rank_state["batcher"])
        del rank_state  # its tensors are memory-mapped, and keep the checkpoint file open
        self._begin()
        return batcher

    def start_offline(self, learner: BaseLearner) -> None:
        """Begin or resume a run that collects nothing. End each iteration with `record_updates`."""
        self._prepare(learner, None)
        self._begin()

    def report(self, figures: dict[str, float]) -> None:
        """Pass `figures` to the `progress` callback, before the run has started."""
        if progress := self._reporters[0]:
            with isolated_callback():
                progress(self.step, figures)

    def next_in_flight(self, agent_info: Mapping[str, Any] | None = None) -> TemporalDictTensor:
        """The next batch of segments, after `check`.

        This keeps `max_pending` requests in flight. Their batches are saved in checkpoints.
        """
        assert self._in_flight is not None
        return self._in_flight.next(agent_info)

    def check(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """Return `batch`, or raise if a reward or an observation in it is NaN or huge."""
        require_learnable(batch, self.task.learned_from(batch), self.task.name, self.step)
        return batch

    def record(self, batch: TemporalDictTensor, **metrics: Tensor | float) -> None:
        """End an iteration: count and log `batch`, log `metrics`, and evaluate and save if due.

        Call it last, after `batcher.update`, and with no request of your own pending.
        """
        assert self._batcher is not None
        self.n_new = sum(all_gather(sum(batch.lengths.tolist())))
        self.step += self.n_new
        # The lag leaves out the update that was just sent, which has learned from this batch.
        lag = self._batcher.policy_version - 1 - fmean(batch.info["policy_version"].tolist() or [0])
        lag /= 2 if self._callbacks else 1  # `_run_callbacks` sends the weights a second time
        self._metrics.add(batch, ({"policy_lag": lag} if batch.n_elems() else {}) | metrics)
        self._end_iteration(batch)

    def record_updates(self, n: int, **metrics: Tensor | float) -> None:
        """End an iteration of an offline run, which has taken n gradient steps."""
        self.step, self.n_new = self.step + n, n
        self._metrics.add(None, metrics)
        self._end_iteration(None)

    def _end_iteration(self, batch: TemporalDictTensor | None) -> None:
        """Run the callbacks, and log, evaluate, save or stop, as is due."""
        asked_to_end = self._run_callbacks(batch)
        is_due = self.step - self._metrics.logged >= self._config.steps / _LOG_POINTS
        row, monitor = self._metrics.row(self.step) if is_due else None, self._monitor

        # From here to the next iteration, an interrupt can save a consistent checkpoint. With
        # several ranks, it must wait until all of them know that the run is stopping.
        self._can_save = n_ranks() == 1
        if monitor:
            monitor.after_iteration(self.step, row, self._metrics)
        wants_to_end = asked_to_end or bool(monitor and monitor.ended)
        is_pause_over = bool(monitor and monitor.saver.may_save())
        votes = all_gather((wants_to_end, is_pause_over, self._signals.received))
        ended, may_save, signals = zip(*votes, strict=True)
        self._ended = any(ended)
        if self.step - self._last_checkpoint_due >= self._config.eval_every:
            self._checkpoint(save=any(may_save))
        if any(signals):
            self._can_save, self._signals.received = True, next(filter(None, signals))
            self._signals.check()
        self._can_save = False
        let_others_draw()

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        monitor = self._monitor
        if error is not None:
            try:  # save only after an interrupt: the weights may have caused any other error
                if self._can_save and issubclass(error, KeyboardInterrupt | SystemExit):
                    self._save_last()
            finally:
                self._resources.__exit__(error, *details)
            return
        with self._resources:
            if not self._started:
                return
            finished = self.step >= self._config.steps  # otherwise the resumed run logs this row
            row = self._metrics.row(self.step) if finished else {}
            if monitor:
                monitor.write(self.step, row)
                monitor.poll_evaluation(blocking=True)
            self._checkpoint()
            if monitor:
                monitor.evaluate_last(self.step)
                failure = monitor.evaluation and monitor.evaluation.failure
                self._write_record(finished and not failure)
                monitor.report(self.step)  # shows the last score
            all_gather(None)  # a barrier, so that the folder is complete when any rank returns
            if monitor and failure:
                raise failure

    def _prepare(self, learner: BaseLearner, sizes: dict[str, Any] | None) -> dict[str, Any]:
        """Check and restore `learner`. Returns this rank's part of the checkpoint, if any."""
        self._learner: BaseLearner = learner
        saved, self._restored = self._restored, {}
        subclass = user_learner_class(self._config)
        if subclass and not isinstance(learner, subclass | TeamLearner):
            raise ValueError(
                f"learner is {name_of(subclass)}, but this algorithm's train builds its own. Have "
                "it call run.make_learner(Learner), or leave learner out."
            )
        self._state: LearnerState = LearnerState(learner)
        named = self._config.callbacks
        callbacks = [(resolve("callbacks", part), keywords) for part, keywords in named]
        self._callbacks: Callbacks = Callbacks(callbacks)
        if self.task.conventions.refuses_misleading_parts:  # false for runs of older releases
            self._state.require_saveable()
        self._identify(learner, [part for part, _ in callbacks])
        is_ours = self._settings["algorithm"] == self._config.algorithm and not subclass
        self._compiling: Compiling = Compiling(
            self._config, self.task, learner, sizes, is_ours, saved
        )
        self._resources.enter_context(self._compiling.active())
        if self._config.video_every:
            # Fail early if the environment cannot be rendered.
            render_episodes(learner.actor, self.task, n_episodes=1, seed=0, max_steps=1)
        # A resumed run that has no checkpoint starts from step 0.
        rank_state = self._restore(saved) if saved else {}
        if self._initial and self._config.init_from:
            initialize(learner, self._initial, self._config.init_from)
            self._initial = {}
        # Broadcast rank 0's state, in case an unseeded generator initialised a network.
        if not saved and n_ranks() > 1:
            self._state.load_state_dict(all_gather_state(storable(self._state.state_dict()))[0])
        self._metrics: Metrics = Metrics(self.step, self.task.logged_info_keys)
        if "metrics" in saved:
            self._metrics.load_state_dict(saved["metrics"])
        return rank_state

    def _begin(self) -> None:
        """Open the run folder, and write the first checkpoint."""
        if rank() == 0:
            self._open_monitor()
        self._folder = all_gather(self._folder)[0]
        self._signals: DeferredSignals = self._resources.enter_context(DeferredSignals())
        self._checkpoint()
        self._started = True

    def _run_callbacks(self, batch: TemporalDictTensor | None) -> bool:
        """Call the user's callbacks. Returns whether one of them ends the run."""
        if not self._callbacks:
            return False
        batcher = WaitingBatcher(self._batcher, self._in_flight.wait) if self._in_flight else None
        asked_to_end = self._callbacks(self.step, batch, batcher or self._batcher, self._learner)
        if self._batcher is not None:  # they may have changed the agent
            self._batcher.update(self._learner.actor.state_dict())
        return asked_to_end

    def _identify(self, learner: BaseLearner, callbacks: list[Any]) -> None:
        """Name the algorithm after the code that really trains, which may be a copy of ours."""
        config, kinds = self._config, [self._learner_class or type(learner), type(self._config)]
        modules = [self._loop_globals["__name__"], *(kind.__module__ for kind in kinds)]
        self._settings = config.to_dict() | {
            "algorithm": algorithm_name(config.algorithm, *modules)
        }
        callbacks = [*callbacks, *map(type, callbacks)]  # an instance runs the code of its class
        train = self._loop_globals.get("train")
        parts = [
            *kinds,
            user_learner_class(config) or type(learner),
            train,
            *self.task.parts(),
            *callbacks,
        ]
        self._code_digest = code_digest(parts)

    def _batcher_settings(self, purpose: str) -> dict[str, Any]:
        config = self._config
        return {
            "n_workers": config.n_workers,
            "backend": config.backend,
            "device": device_of_rank(config.worker_device),
            "compile": self._compiling.agent,
            # A resumed run gets a new seed, so that it does not repeat its first episodes if the
            # saved ones cannot be restored.
            "seed": seed_for(config, f"{purpose} from {self.step}" if self.step else purpose),
            "max_episode_steps": self.task.time_limit(),
            "info_keys": self.task.info_keys,
        }

    def _open_monitor(self) -> None:
        config, enter, evaluation = self._config, self._resources.enter_context, None
        if config.eval_episodes:
            # Evaluation takes too few steps to be worth compiling the agent.
            shared = self._batcher_settings("evaluation")
            settings = {key: shared[key] for key in ("backend", "device", "seed")}
            settings["n_workers"] = min(config.n_workers, 1)
            evaluation = PeriodicEvaluation(config, self.task, self._learner, settings)
            self._resources.callback(evaluation.close)
        if not self._resume:
            self._folder = create_run(config.logdir, self._settings)
            enter(locked(self._folder))
        logger = enter(Logger(self._folder, self.step if self._resume else None))
        if self._resume:
            write_config(self._folder, self._settings)
        self._write_record(finished=False)
        saver = Saver(self._learner, self._state, self.task, logger)
        if evaluation:
            evaluation.open(saver)
        self._monitor = Monitor(
            config, self.task, self._learner, saver, logger, evaluation, self._reporters, self.step
        )

    def _write_record(self, finished: bool) -> None:
        write_record(self.folder, finished, self._code_digest, self._compiling.description())

    def _checkpoint(self, save: bool = True) -> None:
        """Write `last.pt` if `save` is true, and start an evaluation of the current weights."""
        self._last_checkpoint_due = self.step
        if save:
            self._save_last()
        if self._monitor:
            self._monitor.evaluate(self.step)

    def _save_last(self) -> None:
        state: dict[str, Any] = {"random": generator_states()}
        state["callbacks"] = self._callbacks.state_dict(self._learner)
        if self._in_flight:  # before the batcher's state, since this waits for pending requests
            state["in_flight"] = self._in_flight.state_dict()
        if self._batcher is not None:
            state["batcher"] = self._batcher.state_dict()
        if rank():  # a buffer such as BatchNorm's differs from rank to rank
            state["agent"] = self._learner.agent.state_dict()
        _, *others = all_gather_state(storable(state) if rank() else None)
        if self._monitor:
            state |= {"step": self.step, "n_new": self.n_new, "settings": self._settings}
            state |= {"metrics": self._metrics.state_dict(), "other_ranks": others}
            state["compiled"] = self._compiling.description()
            self._monitor.saver.save("last.pt", **self._state.state_dict(), **state)

    def _restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Load a checkpoint into the learner. Returns the part that belongs to this rank."""
        saved_name, name = saved.get("settings", {}).get("algorithm"), self._settings["algorithm"]
        if saved_name not in (None, name):
            raise ValueError(
                f"The run in {self._folder} was trained by {saved_name}, but this is {name}. "
                "Resume it with its own algorithm, or start a new run."
            )
        load_state(self._state, saved, self._folder / "last.pt")
        self.step, self.n_new = saved["step"], saved["n_new"]
        ranks = [saved, *saved["other_ranks"]]
        if len(ranks) != n_ranks():
            warnings.warn(
                f"The run was saved by {len(ranks)} ranks, and this job has {n_ranks()}. It "
                "resumes with new episodes instead of the saved ones.",
                RuntimeWarning,
                stacklevel=3,
            )
        rank_state = ranks[rank()] if len(ranks) == n_ranks() else {}
        if rank() and rank_state:
            self._learner.agent.load_state_dict(rank_state["agent"])
        self._callbacks.load_state_dict((rank_state or saved)["callbacks"])
        set_generator_states((rank_state or saved)["random"])
        return rank_state
