"""What `SegmentBatcher` and `EpisodeBatcher` have in common."""

from __future__ import annotations

import math
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, overload

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from .._utils.interrupts import uninterrupted
from .._utils.memory import require_memory
from .._utils.validation import require_device, whole_number
from ..backends import open_backend
from ..core.agent import Agent
from ..data.arrays import Array, Arrays, numeric
from ..data.temporal import TemporalDictTensor
from ..environments.making import EnvMaker, EnvSource
from ..environments.spaces import leaves
from ..weights.updates import Updates
from ..worker.calls import Outcome
from ..worker.messages import Request, Setup, WorkerError
from .arguments import Info, parse_device, per_row, validate_info_keys
from .assembly import assemble
from .diagnostics import ActionMaskCheck, InfoKeyCheck
from .dispatcher import Dispatcher, Job
from .seeds import Seeds
from .state_format import pack_state, unpack_state, worker_states

if TYPE_CHECKING:
    from typing import Self

T = TypeVar("T")

EPISODE_LIMIT = 250_000  # the most steps in an episode, unless max_episode_steps is set


class Batcher:
    """Owns the workers, and turns their replies into batches. Use it from one thread at a time.

    Attributes:
        n_envs: the number of environments over all workers.
        observation_space: the observation space of one environment.
        action_space: the action space of one environment.
    """

    _KIND: ClassVar[str]

    def __init__(
        self,
        agent: Agent,
        env: EnvSource,
        *,
        n_envs: int,
        n_workers: int,
        backend: str,
        seed: int | None,
        max_episode_steps: int | None,
        info_keys: Iterable[str],
        max_pending: int,
        max_restarts: int,
        n_threads: int,
        device: str | torch.device,
        compile: bool,
    ) -> None:
        self.n_envs = whole_number("n_envs", n_envs, 1)
        n_workers = min(whole_number("n_workers", n_workers, 0), self.n_envs)
        self._max_pending = whole_number("max_pending", max_pending, 1)
        max_restarts = whole_number("max_restarts", max_restarts, 0)
        n_threads = whole_number("n_threads", n_threads, 1)
        if max_episode_steps is not None:
            max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1)
        device = parse_device(device)
        if compile and device.type != "cpu":
            raise ValueError(
                f'device is "{device}", but compiled agents run on the CPU. Leave out either '
                "device or compile=True."
            )
        if backend != "ray":  # Ray's workers may have devices that this machine lacks
            require_device(device)
        self._seeds = Seeds(None if seed is None else whole_number("seed", seed, 0))
        keys, make_env = validate_info_keys(info_keys), EnvMaker(env, max_episode_steps)
        self._is_vector, self._info_keys = make_env.is_vector, InfoKeyCheck(keys)
        self._updates = Updates(agent, bool(compile))
        require_memory(1024 * self.n_envs, f"n_envs={self.n_envs:,}", "Use fewer environments.")

        self._env_indices = np.array_split(np.arange(self.n_envs), max(n_workers, 1))
        setups = [
            Setup(
                worker=worker,
                envs=range(indices[0], indices[-1] + 1),
                make_env=make_env,
                info_keys=keys,
                agent=self._updates.copy,
                weight_layout=self._updates.layout,
                seed=self._seeds.for_worker(worker),
                n_local_workers=1 if backend == "ray" else len(self._env_indices),
                n_threads=n_threads,
                episode_limit=max_episode_steps or EPISODE_LIMIT,
                device=device,
                compile=bool(compile),
            )
            for worker, indices in enumerate(self._env_indices)
        ]
        workers = open_backend(backend, n_workers, self._max_pending)
        self._finalizer = weakref.finalize(self, workers.close)
        self._dispatcher: Dispatcher | None = Dispatcher(workers, setups, max_restarts)
        self._closed_by = "close()"
        # Whether `state_dict` raises for an environment that cannot be saved. It is false only
        # after resuming from format version 1, which left such state out.
        self._strict_saving = True
        self._max_steps_checked = 0  # the largest request that was found to fit in memory
        try:
            ready = self._dispatcher.start()
            self.observation_space, self.action_space = ready.spaces
            self._n_players = ready.n_players
            self._updates.watch_environments(ready.env_classes)
            self._mask_check = ActionMaskCheck(keys, ready)
        except BaseException:
            self._finalizer()
            raise
        parts = leaves(self.observation_space, "frame") + leaves(self.action_space, "action")
        self._step_size = 32 + 2 * sum(
            math.prod(part.shape) * part.dtype.itemsize for part in parts
        )
        self._step_size *= max(self._n_players, 1)
        self._settings = {  # a saved state must match these
            "kind": self._KIND,
            "n_envs": self.n_envs,
            "info_keys": list(keys),
            "spaces": {part.key: f"{part.dtype}{list(part.shape)}" for part in parts},
        }

    @overload
    def get(
        self, blocking: Literal[True] = True, timeout: float | None = None
    ) -> TemporalDictTensor: ...
    @overload
    def get(self, blocking: bool, timeout: float | None = None) -> TemporalDictTensor | None: ...
    def get(self, blocking: bool = True, timeout: float | None = None) -> TemporalDictTensor | None:
        """Return the batch of the oldest request, `[B, T, ...]`. Nothing overwrites it later.

        Args:
            blocking: if false, return `None` when the batch is not ready.
            timeout: the seconds to wait before raising `TimeoutError`, after which `get` may be
                called again. With `n_workers=0`, the steps are played inside this call, however
                long that takes.

        Raises:
            WorkerError: a worker raised an exception or died. This closes the batcher.
            ValueError: with `compile=True`, the agent cannot be compiled. This also closes it.
        """
        dispatcher = self._require_open()
        _check_timeout(timeout)
        if not dispatcher.pending:
            raise RuntimeError(
                "get has nothing to return: no request is pending. Call execute first."
            )
        if not self._close_on_error(dispatcher.wait, timeout if blocking else 0):
            if not blocking:
                return None
            raise TimeoutError(
                f"No batch after {timeout:g} s: still waiting for {dispatcher.describe_awaited()}. "
                "An environment may be slow or stuck. Allow more time, or close the batcher."
            )
        job = dispatcher.pending[0]
        batch = assemble(job, dispatcher.backend.slots)
        self._close_on_error(self._info_keys.check, job.replies.values(), batch)
        self._mask_check.check(batch)
        self._on_batch_received(job)
        del dispatcher.pending[0]
        return batch

    def update(self, state_dict: Agent | Mapping[str, Tensor]) -> None:
        """Send the agent to the workers for later requests. Pending requests are not affected.

        This copies its parameters and buffers, and any numbers, flags and arrays that you have
        changed on it. If you pass a `state_dict`, those other values are read from the agent that
        the batcher was created with.

        Raises:
            ValueError: the agent has changed in some other way, which cannot be applied to the
                workers' copies. Nothing is sent in that case.
        """
        self._require_open().update(self._updates.tensors(state_dict))

    @property
    def policy_version(self) -> int:
        """The number of calls to `update` so far."""
        return self._require_open().policy_version

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every environment, through its wrappers; return the results in order.

        Arguments and results are copied. This raises if a request is pending. If an environment
        raises, its exception is raised here, and the batcher remains usable.
        """
        self._require_idle("call")
        if name in ("reset", "step", "close"):
            raise ValueError(
                f'name is "{name}", which would put the environments out of sync with the batcher. '
                "Use the batcher's own reset, collect or close."
            )
        pickled = cloudpickle.dumps((name, args, kwargs))
        return tuple(
            result
            for results in self._call_envs("call", [pickled] * len(self._env_indices))
            for result in results
        )

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Get an attribute of every environment. As in Gymnasium, this is `call(name)`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment, through its wrappers. Errors are as for `call`.

        A list or tuple gives one value per environment; any other value is given to all of them. A
        worker that replaces a failed one gets the latest values.
        """
        self._require_idle("set_attr")
        values = list(values) if isinstance(values, list | tuple) else [values] * self.n_envs
        if len(values) != self.n_envs:
            raise ValueError(
                f'"{name}" got {len(values)} values, for {self.n_envs} environments. Give one for '
                f"each. To give all the same list, repeat it: [value] * {self.n_envs}."
            )
        pickled = [
            cloudpickle.dumps((name, [values[i] for i in indices])) for indices in self._env_indices
        ]
        self._call_envs("set_attr", pickled)
        self._require_open().attributes[name] = pickled

    def state_dict(self) -> dict[str, Any]:
        """The state of every episode, as tensors and plain values. It excludes the weights.

        A new batcher that loads it, and gets the same weights, continues bit for bit. It includes
        the state of each environment or wrapper that has `state_dict` and `load_state_dict`, the
        statistics of Gymnasium's normalising wrappers, and the values given to `set_attr`.

        Raises:
            RuntimeError: a request is pending.
            ValueError: one of those values cannot be saved. The batcher remains usable.
        """
        self._require_idle("state_dict")
        workers = self._call_workers("state_dict", [()] * len(self._env_indices))
        problems = [
            problem for worker in workers for problem in worker["environments"].pop("problems")
        ]
        if problems and self._strict_saving:
            raise ValueError(f"The batcher's state cannot be saved: {problems[0]}")
        self._require_open().environments = [worker["environments"] for worker in workers]
        if not problems:  # otherwise the saved state may lack some values from `set_attr`
            self._require_open().attributes = {}
        state: dict[str, Any] = {
            "settings": self._settings,
            "seeds": self._seeds.state_dict(),
            "workers": workers,
            "missing_info_keys": sorted(self._info_keys.missing),
            "saves_all": self._strict_saving,
        }
        return pack_state(state | self._request_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from the `state_dict` of a batcher that was created with the same arguments.

        Each running episode is replayed up to its saved step. If any step differs, this warns, and
        that worker starts new episodes. The environments get their saved state either way.
        """
        self._require_idle("load_state_dict")
        state = unpack_state(state, self._settings)
        saved = state["workers"]
        current = self._call_workers("state_dict", [()] * len(self._env_indices))
        workers = worker_states(saved, current)
        self._reset_on_next_request()  # in case this call is interrupted
        problems = self._call_workers("load_state_dict", [(worker,) for worker in workers])
        problem = next(filter(None, problems), None)
        self._seeds.load_state_dict(state["seeds"])
        self._load_request_state(state)
        self._info_keys.missing &= set(state["missing_info_keys"])
        self._strict_saving = state["saves_all"]
        self._require_open().environments = [worker["environments"] for worker in workers]
        self._require_open().attributes = {}
        if len(saved) == len(workers):
            self._require_open().running = {
                worker: rows
                for worker, worker_state in enumerate(saved)
                if (rows := worker_state["schedule"]["running"]) is not None
            }
        else:
            problem = f"it has {len(workers)} workers, and was saved with {len(saved)}"
            self._reset_on_next_request()
        if problem and any("record" in worker_state for worker_state in saved):
            warnings.warn(
                f"The batcher starts new episodes instead of the saved ones: {problem}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        """Stop the workers and free their memory, within five seconds. Safe to call twice."""
        if self._dispatcher is not None:
            self._shut_down("close()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request_state(self) -> dict[str, Any]:
        """What the next request inherits from the last one, for `state_dict`."""
        raise NotImplementedError

    def _load_request_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _call_workers(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._close_on_error(self._require_open().call, method, arguments)

    def _call_envs(self, method: str, pickled: list[bytes]) -> list[Any]:
        """Run `call` or `set_attr` in every worker, and re-raise the first exception, if any."""
        outcomes: list[Outcome] = self._call_workers(method, [(data,) for data in pickled])
        for worker, outcome in enumerate(outcomes):
            if outcome.traceback is not None:
                cause = WorkerError(f"In worker {worker}:\n{outcome.traceback}")
                raise pickle.loads(outcome.pickled) from cause
        return [pickle.loads(outcome.pickled) for outcome in outcomes]

    def _close_on_error(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and close the batcher if it raises an error."""
        try:
            return function(*arguments)
        except Warning:
            raise  # a warning that was turned into an error leaves the batcher usable
        except Exception as error:
            self._shut_down(f"an earlier {type(error).__name__}")
            raise

    def _on_batch_received(self, job: Job) -> None:
        """Called just before `get` returns a job's batch."""

    def _reset_on_next_request(self) -> None:
        """Called when the running episodes are abandoned, so that no request continues them."""

    def _require_open(self) -> Dispatcher:
        if self._dispatcher is None:
            raise RuntimeError(
                f"This batcher was closed by {self._closed_by}, and its workers are gone. "
                "Make a new one; a `with` block closes its batcher at the end."
            )
        return self._dispatcher

    def _shut_down(self, reason: str) -> None:
        with uninterrupted():
            self._dispatcher, self._closed_by = None, reason
            vars(self).pop("_updates", None)  # it holds a copy of the agent
            self._finalizer()

    def _require_idle(self, call: str) -> None:
        if self._require_open().pending:
            raise RuntimeError(f"{call} was called while a request is pending. Call get first.")

    def _require_free_slot(self) -> None:
        if len(self._require_open().pending) == self._max_pending:
            raise RuntimeError(
                f"max_pending={self._max_pending} requests are pending already. "
                "Call get first, or make the batcher with a larger max_pending."
            )

    def _require_single_envs(self, argument: str) -> None:
        if self._is_vector:
            raise ValueError(
                f"{argument} cannot be used with VectorEnvs: a vector environment starts its "
                "episodes without a seed or options for each. Leave it out, or give the batcher "
                "an id or a function that makes one environment."
            )

    def _require_memory(self, n_steps: int, what: str, remedy: str) -> None:
        """Raise if a request's slots and batch cannot fit, as estimated from the spaces alone."""
        if n_steps > self._max_steps_checked:
            require_memory(n_steps * self._step_size * (self._max_pending + 1), what, remedy)
            self._max_steps_checked = n_steps

    def _per_row(self, name: str, info: Info, n: int, unit: str) -> Arrays:
        """Expand `agent_info` or `env_info` to n environments or episodes, or to their players."""
        if name == "agent_info" and self._n_players:
            n, unit = n * self._n_players, "row"
        return per_row(name, info, n, unit)

    def _submit(self, request: Request, rows: list[Array], info: Arrays) -> None:
        """Split a request for the whole batch between the workers, and send it.

        Call this under `uninterrupted`, together with the code that records that it was sent, so
        that Ctrl-C cannot separate the two.
        """
        dispatcher, n_players = self._require_open(), max(self._n_players, 1)
        job = Job(rows={}, requests={}, info={})
        for worker, request_rows in enumerate(rows):
            if not len(request_rows):
                continue
            batch_rows = request_rows
            if n_players > 1:  # each game has a row for each of its players
                batch_rows = (n_players * request_rows[:, None] + np.arange(n_players)).ravel()
            job.rows[worker] = batch_rows
            job.requests[worker] = request._replace(
                seeds=[request.seeds[row] for row in request_rows.tolist()],
                env_seeds=None if request.env_seeds is None else request.env_seeds[request_rows],
                agent_info={key: values[batch_rows] for key, values in request.agent_info.items()},
                env_info={key: values[request_rows] for key, values in request.env_info.items()},
            )
        info = {f"env_info/{k}": values for k, values in numeric(request.env_info).items()} | info
        info["policy_version"] = np.full(len(request.seeds), dispatcher.policy_version, np.int64)
        if self._n_players:
            info = {key: values.repeat(n_players, 0) for key, values in info.items()}
            info["player"] = np.tile(np.arange(n_players, dtype=np.int64), len(request.seeds))
        job.info = {
            f"agent_info/{key}": values for key, values in request.agent_info.items()
        } | info
        dispatcher.submit(job)

    def _collect(self, execute: Callable[[], None], timeout: float | None) -> TemporalDictTensor:
        self._require_idle("collect")
        _check_timeout(timeout)
        sent = False
        try:
            execute()
            sent = True
            return self.get(timeout=timeout)
        except BaseException:
            with uninterrupted():
                if self._dispatcher is not None and (sent or self._dispatcher.pending):
                    self._dispatcher.drop()
                    self._reset_on_next_request()
            raise


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}. Give seconds, 0 or more, or None for no limit.")
