"""What every algorithm does besides learning: it counts steps, saves, resumes and stops."""

import contextlib
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from batchers import EpisodeBatcher, Logger, SegmentBatcher, TemporalDictTensor

from ..networks.collectives import gathered, n_ranks, rank
from ..settings.config import TrainingConfig, require_within_limits, seed_for
from ..settings.names import algorithm_name, name_of, resolve
from .building import AnyLearner, make_learner, own_learner_class
from .callbacks import Callbacks, WaitingBatcher
from .checkpoints import storable
from .distributed import device_of_rank, joined_ranks
from .folder import create_run, last_checkpoint, load_part, occupied, write_config
from .global_rng import generator_states, others_turn, seeded, set_generator_states
from .in_flight import InFlight
from .learner import BaseLearner
from .learner_state import LearnerState
from .metrics import Metrics, OnLog, Progress
from .monitoring import Journal
from .nan_checks import require_learnable
from .periodic_evaluation import PeriodicEvaluation
from .provenance import code_digest, write_record
from .rendering import film
from .saver import Saver
from .signals import Stopper
from .task import Task
from .warm_start import initialize, read_initial

AnyBatcher = TypeVar("AnyBatcher", SegmentBatcher, EpisodeBatcher)

_LOG_POINTS = 500  # how many times a run logs its training metrics, at most


class Run:
    """The record of one run. Give it to `train_on_policy` or `train_off_policy`.

    In a loop of your own, enter it, build a learner and call `start`. Then call `check` and
    `record` in each iteration.

    Inside the block, the global generators are seeded. Nothing is written before `start`, and
    evaluation cannot change what training does. Under `torchrun` every rank has a `Run`, and the
    first writes the folder.

    Args:
        config: the run's settings.
        progress: is called about once a second or more, with the step and the latest returns.
        resume: go on with the run in `config.logdir`.
        on_log: is called with the step, each logged row, and the agent. `False` ends the run.

    Attributes:
        task: makes the environment, and the user's parts.
        step: the environment steps recorded so far.
        n_new: those of the last batch.
    """

    def __init__(
        self,
        config: TrainingConfig,
        progress: Progress | None = None,
        resume: bool = False,
        on_log: OnLog | None = None,
    ) -> None:
        if resume and config.logdir is None:
            raise ValueError("resume is true, but logdir is None. Give the run's folder there.")
        if not resume:
            require_within_limits(config)
        self._loop = inspect.stack(0)[1].frame.f_globals  # those of the module that trains
        self.step = self.n_new = 0
        self._config, self._resume, self._reporters = config, resume, (progress, on_log)
        self._learner_class: type | None = None  # the algorithm's own, once `make_learner` knows it
        self._folder = Path(config.logdir or "")
        self._journal: Journal | None = None
        self._in_flight: InFlight | None = None
        self._restored: dict[str, Any] = {}  # the checkpoint to go on from, until `start`
        self._started = self._ended = False
        self._can_save = False  # only between iterations is a checkpoint worth resuming from

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(joined_ranks(self._config))
            stack.enter_context(seeded(self._config))
            if self._resume:
                if rank() == 0:  # first: another process may still write
                    stack.enter_context(occupied(self._folder))
                gathered(None)  # the other ranks wait for that
                self._restored = last_checkpoint(self._folder, self._config)
            source = None if self._restored else self._config.init_from
            self._initial = read_initial(source) if source else {}
            inherited = {k: v for k, v in self._initial.items() if k in ("agent", "encoder_format")}
            self.task = Task(self._config, self._restored or inherited)
            if difference := self.task.difference(self._restored):
                raise ValueError(f"{difference} Register it as it was, or start a new run.")
            self._resources = stack.pop_all()
        return self

    @property
    def folder(self) -> Path:
        """The run folder, once started."""
        return self._journal.logger.logdir if self._journal else self._folder

    @property
    def remaining(self) -> float:
        """The share of the steps that is still to come: from 1 down to 0."""
        return 0.0 if self._ended else self._config.fraction_remaining(self.step)

    def make_learner(self, learner_class: type[AnyLearner]) -> AnyLearner:
        """The algorithm's learner, or that of the subclass which the `learner` setting names."""
        self._learner_class = learner_class
        return make_learner(learner_class, self._config, self.task)

    def start(self, learner: BaseLearner, kind: type[AnyBatcher], **settings: Any) -> AnyBatcher:
        """Begin or resume the run. Returns a batcher of this `kind`, which plays `learner.actor`.

        `settings` are the batcher's arguments that are not among those of every algorithm. Each
        rank gets its share of `n_envs`.
        """
        self._learner, saved, self._restored = learner, self._restored, {}
        if (subclass := own_learner_class(self._config)) and not isinstance(learner, subclass):
            raise ValueError(
                f"learner is {name_of(subclass)}, but this algorithm's train builds its own. Have "
                "it call run.make_learner(Learner), or leave learner out."
            )
        self._state = LearnerState(learner)
        callbacks = [(resolve("callbacks", part), own) for part, own in self._config.callbacks]
        self._callbacks = Callbacks(callbacks)
        if self.task.conventions.refuses_misleading_parts:
            self._state.require_saveable()
        self._identify(learner, [part for part, _ in callbacks])
        if self._config.video_every:
            film(learner.actor, self.task, 1, 0, max_steps=1)  # if it cannot draw, say so now
        own = self._restore(saved) if saved else {}  # a run without a checkpoint starts from 0
        if self._initial and self._config.init_from:
            initialize(learner, self._initial, self._config.init_from)
            self._initial = {}
        if not saved and n_ranks() > 1:  # a network may have drawn from a generator of its own
            self._state.load_state_dict(gathered(storable(self._state.state_dict()))[0])
        settings = self._batcher_settings(f"training {rank()}" if rank() else "training") | settings
        if "n_envs" in settings:
            settings["n_envs"] = len(range(rank(), settings["n_envs"], n_ranks()))
        env = self.task.env(training=True)
        if self.task.conventions.logs_success:
            env = self.task.env_with_success(training=True)
            settings["info_keys"] = [*settings["info_keys"], *self.task.success_keys]
        batcher = kind(learner.actor, env, **settings)
        self._batcher: SegmentBatcher | EpisodeBatcher = self._resources.enter_context(batcher)
        if isinstance(batcher, SegmentBatcher):
            self._in_flight = InFlight(batcher, settings.get("max_pending", 1), self.check)
            if "in_flight" in own:
                self._in_flight.load_state_dict(own["in_flight"])
        if "batcher" in own:
            batcher.load_state_dict(own["batcher"])
        self._metrics = Metrics(self.step, self.task.logged_info_keys)
        if "metrics" in saved:
            self._metrics.load_state_dict(saved["metrics"])
        del saved, own  # which hold their file open

        if rank() == 0:
            self._open_journal()
        self._folder = gathered(self._folder)[0]
        self._stopper = self._resources.enter_context(Stopper())
        self._checkpoint()
        self._started = True
        return batcher

    def next_in_flight(self, agent_info: Mapping[str, Any] | None = None) -> TemporalDictTensor:
        """The next segments, checked. `max_pending` requests go on, and checkpoints hold them."""
        assert self._in_flight is not None
        return self._in_flight.next(agent_info)

    def check(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """`batch`, unless a reward or an observation in it is NaN, or too large to learn from."""
        require_learnable(batch, self.task.learned_from(batch), self.task.name, self.step)
        return batch

    def record(self, batch: TemporalDictTensor, **metrics: Tensor | float) -> None:
        """End an iteration: count the steps of `batch`, log it and `metrics`, see to what is due.

        Call it last, after `batcher.update`, and with no request of your own pending.
        """
        self.n_new = sum(gathered(int(batch.lengths.sum())))
        self.step += self.n_new
        lag = self._batcher.policy_version - 1 - batch.info["policy_version"].double().mean()
        lag /= 2 if self._callbacks else 1  # since `_call_back` sends the weights a second time
        self._metrics.add(batch, ({"policy_lag": lag} if batch.n_elems() else {}) | metrics)
        asked_to_end = self._call_back(batch)
        is_due = self.step - self._metrics.logged >= self._config.steps / _LOG_POINTS
        row, journal = self._metrics.row(self.step) if is_due else None, self._journal

        self._can_save = n_ranks() == 1  # several save only where all of them know of the stop
        if journal:
            journal.note(self.step, row, self._metrics)
        own = asked_to_end or (journal and journal.ended), journal and journal.saver.may_save()
        ended, may_save, signals = zip(*gathered((*own, self._stopper.received)), strict=True)
        self._ended = any(ended)
        if self.step - self._saved >= self._config.eval_every:
            self._checkpoint(save=any(may_save))
        if any(signals):
            self._can_save, self._stopper.received = True, next(filter(None, signals))
            self._stopper.check()
        with others_turn():
            self._can_save = False

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        journal = self._journal
        if error is not None:
            try:  # after any other error, the weights may be its cause
                if self._can_save and issubclass(error, KeyboardInterrupt | SystemExit):
                    self._save_last()
            finally:
                self._resources.__exit__(error, *details)
            return
        with self._resources:
            if not self._started:
                return
            finished = self.step >= self._config.steps  # or the row is left for the resumed run
            row = self._metrics.row(self.step) if finished else {}
            if journal:
                journal.write(self.step, row)
                journal.take_score(blocking=True)
            self._checkpoint()
            if journal:
                journal.evaluate_last(self.step)
                failure = journal.evaluation and journal.evaluation.failure
                write_record(self.folder, finished and not failure, self._code)
                journal.report(self.step)  # shows the last score
            gathered(None)  # so that the folder is complete when any rank returns
            if journal and failure:
                raise failure

    def _call_back(self, batch: TemporalDictTensor) -> bool:
        """Call the user's callbacks. Returns whether one of them ends the run."""
        if not self._callbacks:
            return False
        batcher = WaitingBatcher(self._batcher, self._in_flight.wait) if self._in_flight else None
        asked_to_end = self._callbacks(self.step, batch, batcher or self._batcher, self._learner)
        self._batcher.update(self._learner.actor.state_dict())  # they may have changed the agent
        return asked_to_end

    def _identify(self, learner: BaseLearner, callbacks: list[Any]) -> None:
        """Name the algorithm after the code that really trains, which may be a copy of ours."""
        config, kinds = self._config, [self._learner_class or type(learner), type(self._config)]
        modules = [self._loop["__name__"], *(kind.__module__ for kind in kinds)]
        self._settings = config.to_dict() | {
            "algorithm": algorithm_name(config.algorithm, *modules)
        }
        callbacks = [*callbacks, *map(type, callbacks)]  # an instance runs the code of its class
        parts = [*kinds, type(learner), self._loop.get("train"), *self.task.parts(), *callbacks]
        self._code = code_digest(parts)

    def _batcher_settings(self, purpose: str) -> dict[str, Any]:
        config = self._config
        return {
            "n_workers": config.n_workers,
            "backend": config.backend,
            "device": device_of_rank(config.worker_device),
            "compile": config.compile,
            # Episodes that cannot be restored must not be those that the run began with.
            "seed": seed_for(config, f"{purpose} from {self.step}" if self.step else purpose),
            "max_episode_steps": self.task.time_limit(),
            "info_keys": self.task.info_keys,
        }

    def _open_journal(self) -> None:
        config, enter, evaluation = self._config, self._resources.enter_context, None
        if config.eval_episodes:
            # It plays too few steps to pay for compiling the agent.
            shared = self._batcher_settings("evaluation")
            settings = {key: shared[key] for key in ("backend", "device", "seed")}
            settings["n_workers"] = min(config.n_workers, 1)
            evaluation = PeriodicEvaluation(config, self.task, self._learner, settings)
            self._resources.callback(evaluation.close)
        if not self._resume:
            self._folder = create_run(config.logdir, self._settings)
            enter(occupied(self._folder))
        logger = enter(Logger(self._folder, self.step if self._resume else None))
        if self._resume:
            write_config(self._folder, self._settings)
        write_record(self._folder, False, self._code)
        saver = Saver(self._learner, self._state, self.task, logger)
        if evaluation:
            evaluation.open(saver)
        self._journal = Journal(
            config, self.task, self._learner, saver, logger, evaluation, self._reporters, self.step
        )

    def _checkpoint(self, save: bool = True) -> None:
        """Save everything, and have the weights evaluated."""
        self._saved = self.step
        if save:
            self._save_last()
        if self._journal:
            self._journal.evaluate(self.step)

    def _save_last(self) -> None:
        own: dict[str, Any] = {"random": generator_states()}
        own["callbacks"] = self._callbacks.state_dict(self._learner)
        if self._in_flight:  # first, since it waits for the requests
            own["in_flight"] = self._in_flight.state_dict()
        own["batcher"] = self._batcher.state_dict()
        if rank():  # a buffer such as BatchNorm's differs from rank to rank
            own["agent"] = self._learner.agent.state_dict()
        _, *others = gathered(storable(own) if rank() else None)
        if self._journal:
            own |= {"step": self.step, "n_new": self.n_new, "settings": self._settings}
            own |= {"metrics": self._metrics.state_dict(), "other_ranks": others}
            self._journal.saver.save("last.pt", **self._state.state_dict(), **own)

    def _restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Load a checkpoint into the learner. Returns this rank's own part of it."""
        then, now = saved.get("settings", {}).get("algorithm"), self._settings["algorithm"]
        if then not in (None, now):
            raise ValueError(
                f"The run in {self._folder} was trained by {then}, but this is {now}. Resume it "
                "with its own algorithm, or start a new run."
            )
        load_part(self._state, saved, self._folder / "last.pt")
        self.step, self.n_new = saved["step"], saved["n_new"]
        ranks = [saved, *saved["other_ranks"]]
        if len(ranks) != n_ranks():
            warnings.warn(
                f"The run was saved by {len(ranks)} ranks, and this job has {n_ranks()}. It goes "
                "on with new episodes in place of the saved ones.",
                RuntimeWarning,
                stacklevel=3,
            )
        own = ranks[rank()] if len(ranks) == n_ranks() else {}
        if rank() and own:
            self._learner.agent.load_state_dict(own["agent"])
        self._callbacks.load_state_dict((own or saved)["callbacks"])
        set_generator_states((own or saved)["random"])
        return own
