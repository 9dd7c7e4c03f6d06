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
from ..data.arrays import Array, Arrays
from ..data.temporal import TemporalDictTensor
from ..environments.making import EnvMaker, EnvSource
from ..environments.spaces import leaves
from ..weights.updates import Updates
from ..worker.calls import Outcome
from ..worker.messages import Request, Setup, WorkerError
from .arguments import Info, checked_info_keys, parsed_device, per_row
from .assembly import assemble
from .diagnostics import ActionMaskCheck, InfoKeyCheck
from .dispatcher import Dispatcher, Job
from .seeds import Seeds
from .state_format import packed, unpacked, worker_states

if TYPE_CHECKING:
    from typing import Self

T = TypeVar("T")

EPISODE_LIMIT = 250_000  # steps of a whole episode, unless max_episode_steps allows more


class Batcher:
    """Owns the workers, and turns their replies into batches. Use it from one thread at a time.

    Attributes:
        n_envs: the number of environments over all workers.
        observation_space: that of one environment.
        action_space: that of one environment.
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
        device = parsed_device(device)
        if compile and device.type != "cpu":
            raise ValueError(
                f'device is "{device}", but compiled agents run on the CPU. Leave out either '
                "device or compile=True."
            )
        if backend != "ray":  # whose workers may have devices that this machine lacks
            require_device(device)
        self._seeds = Seeds(None if seed is None else whole_number("seed", seed, 0))
        keys, make_env = checked_info_keys(info_keys), EnvMaker(env, max_episode_steps)
        self._is_vector, self._info_keys = make_env.is_vector, InfoKeyCheck(keys)
        self._updates = Updates(agent, bool(compile))
        require_memory(1024 * self.n_envs, f"n_envs={self.n_envs:,}", "Use fewer environments.")

        self._shares = np.array_split(np.arange(self.n_envs), max(n_workers, 1))
        setups = [
            Setup(
                worker=worker,
                envs=range(share[0], share[-1] + 1),
                make_env=make_env,
                info_keys=keys,
                agent=self._updates.copy,
                weight_layout=self._updates.layout,
                seed=self._seeds.for_worker(worker),
                n_neighbours=1 if backend == "ray" else len(self._shares),
                n_threads=n_threads,
                episode_limit=max_episode_steps or EPISODE_LIMIT,
                device=device,
                compile=bool(compile),
            )
            for worker, share in enumerate(self._shares)
        ]
        workers = open_backend(backend, n_workers, self._max_pending)
        self._finalizer = weakref.finalize(self, workers.close)
        self._dispatcher: Dispatcher | None = Dispatcher(workers, setups, max_restarts)
        self._closed_by = "close()"
        self._saves_all = True  # unless it goes on from a state that was saved without environments
        self._largest = 0  # the most steps that memory was found to be enough for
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
        self._settings = {  # what a saved state must agree with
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
        """The batch of the oldest request, `[B, T, ...]`. It is yours: nothing overwrites it.

        Args:
            blocking: if false, return `None` when the batch is not ready.
            timeout: the seconds to wait before `TimeoutError`, after which `get` may be called
                again. With `n_workers=0`, the steps are played in this call, however long it takes.

        Raises:
            WorkerError: a worker raised or died. The batcher is then closed.
            ValueError: with `compile=True`, the agent cannot be compiled. Likewise.
        """
        dispatcher = self._open()
        _check_timeout(timeout)
        if not dispatcher.pending:
            raise RuntimeError(
                "get has nothing to return: no request is pending. Call execute first."
            )
        if not self._or_close(dispatcher.wait, timeout if blocking else 0):
            if not blocking:
                return None
            raise TimeoutError(
                f"No batch after {timeout:g} s: still waiting for {dispatcher.late()}. An "
                "environment may be slow or stuck. Allow more time, or close the batcher."
            )
        job = dispatcher.pending[0]
        batch = assemble(job, dispatcher.backend.slots)
        self._or_close(self._info_keys.check, job.replies.values(), batch)
        self._mask_check.check(batch)
        self._received(job)
        del dispatcher.pending[0]
        return batch

    def update(self, state_dict: Agent | Mapping[str, Tensor]) -> None:
        """Copy the agent for later requests. Pending requests keep the one they had.

        That is its weights and buffers, and the numbers, flags and arrays that you have changed on
        it. With a `state_dict`, those come from the agent that the batcher was made with.

        Raises:
            ValueError: for any other change, which the workers could not follow. Nothing is copied.
        """
        self._open().update(self._updates.tensors(state_dict))

    @property
    def policy_version(self) -> int:
        """The number of calls to `update` so far."""
        return self._open().policy_version

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every environment, through its wrappers: one result each, in order.

        It raises while a request is pending. So it does if an environment raises, and the batcher
        then stays usable. Arguments and results are copies.
        """
        self._require_idle("call")
        if name in ("reset", "step", "close"):
            raise ValueError(
                f'name is "{name}", which would leave the batcher\'s episodes behind. Use the '
                "batcher's own reset, collect or close."
            )
        pickled = cloudpickle.dumps((name, args, kwargs))
        return tuple(
            each for own in self._ask("call", [pickled] * len(self._shares)) for each in own
        )

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every environment. As in Gymnasium, this is `call(name)`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment, through its wrappers. It fails as `call` does.

        A list or tuple gives one value per environment, and anything else stands for all. A worker
        that replaces a lost one gets the latest values.
        """
        self._require_idle("set_attr")
        values = list(values) if isinstance(values, list | tuple) else [values] * self.n_envs
        if len(values) != self.n_envs:
            raise ValueError(
                f'"{name}" got {len(values)} values, for {self.n_envs} environments. Give one for '
                f"each. To give all the same list, repeat it: [value] * {self.n_envs}."
            )
        pickled = [cloudpickle.dumps((name, [values[i] for i in own])) for own in self._shares]
        self._ask("set_attr", pickled)
        self._open().attributes[name] = pickled

    def state_dict(self) -> dict[str, Any]:
        """Where every episode stands, as tensors and plain values. The weights are not part of it.

        A new batcher that loads it, and gets the same weights, plays on with the same bits. It
        includes the state of each environment or wrapper that has `state_dict` and
        `load_state_dict`, that of Gymnasium's normalising wrappers, and the values of `set_attr`.

        Raises:
            RuntimeError: a request is pending.
            ValueError: one of those cannot be saved. The batcher stays usable.
        """
        self._require_idle("state_dict")
        workers = self._call("state_dict", [()] * len(self._shares))
        problems = [problem for own in workers for problem in own["environments"].pop("problems")]
        if problems and self._saves_all:
            raise ValueError(f"The batcher's state cannot be saved: {problems[0]}")
        self._open().environments = [own["environments"] for own in workers]
        if not problems:  # or some of them are not in that state
            self._open().attributes = {}
        own: dict[str, Any] = {
            "settings": self._settings,
            "seeds": self._seeds.state_dict(),
            "workers": workers,
            "missing_info_keys": sorted(self._info_keys.missing),
            "saves_all": self._saves_all,
        }
        return packed(own | self._request_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict` of a batcher that was made with the same arguments.

        Each running episode is played again up to its step. If any step differs, this warns, and
        that worker starts new episodes. The environments get their saved state either way.
        """
        self._require_idle("load_state_dict")
        state = unpacked(state, self._settings)
        saved, present = state["workers"], self._call("state_dict", [()] * len(self._shares))
        workers = worker_states(saved, present)
        self._start_over()  # which stands if this call is interrupted
        problems = self._call("load_state_dict", [(own,) for own in workers])
        problem = next(filter(None, problems), None)
        self._seeds.load_state_dict(state["seeds"])
        self._load_request_state(state)
        self._info_keys.missing &= set(state["missing_info_keys"])
        self._saves_all = state["saves_all"]
        self._open().environments = [own["environments"] for own in workers]
        self._open().attributes = {}
        if len(saved) == len(workers):
            self._open().running = {
                worker: rows
                for worker, own in enumerate(saved)
                if (rows := own["schedule"]["running"]) is not None
            }
        else:
            problem = f"it has {len(workers)} workers, and was saved with {len(saved)}"
            self._start_over()
        if problem and any("record" in own for own in saved):
            warnings.warn(
                f"The batcher goes on with new episodes in place of saved ones: {problem}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        """End the workers and free their memory, within five seconds. Safe to call twice."""
        if self._dispatcher is not None:
            self._shut_down("close()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request_state(self) -> dict[str, Any]:
        """What the next request takes over from the last, for `state_dict`."""
        raise NotImplementedError

    def _load_request_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._or_close(self._open().call, method, arguments)

    def _ask(self, method: str, pickled: list[bytes]) -> list[Any]:
        """What each worker's environments answer. The first exception among them is raised."""
        outcomes: list[Outcome] = self._call(method, [(own,) for own in pickled])
        for worker, outcome in enumerate(outcomes):
            if outcome.traceback is not None:
                cause = WorkerError(f"In worker {worker}:\n{outcome.traceback}")
                raise pickle.loads(outcome.pickled) from cause
        return [pickle.loads(outcome.pickled) for outcome in outcomes]

    def _or_close(self, wait: Callable[..., T], *arguments: Any) -> T:
        """Wait for the workers. An error in that closes the batcher."""
        try:
            return wait(*arguments)
        except Warning:
            raise  # with warnings turned into errors: the batcher is still sound
        except Exception as error:
            self._shut_down(f"an earlier {type(error).__name__}")
            raise

    def _received(self, job: Job) -> None:
        """Called when a job's batch is handed over."""

    def _start_over(self) -> None:
        """Called when a request is abandoned, so that the next one does not go on from it."""

    def _open(self) -> Dispatcher:
        if self._dispatcher is None:
            raise RuntimeError(
                f"This batcher was closed by {self._closed_by}, and its workers are gone. "
                "Make a new one; a `with` block closes its batcher at the end."
            )
        return self._dispatcher

    def _shut_down(self, reason: str) -> None:
        with uninterrupted():
            self._dispatcher, self._closed_by = None, reason
            vars(self).pop("_updates", None)  # which holds a copy of the agent
            self._finalizer()

    def _require_idle(self, call: str) -> None:
        if self._open().pending:
            raise RuntimeError(f"{call} was called while a request is pending. Call get first.")

    def _require_room(self) -> None:
        if len(self._open().pending) == self._max_pending:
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
        """Refuse a request whose slots and batch cannot fit, going by the spaces alone."""
        if n_steps > self._largest:
            require_memory(n_steps * self._step_size * (self._max_pending + 1), what, remedy)
            self._largest = n_steps

    def _per_row(self, name: str, info: Info, n: int, unit: str) -> Arrays:
        """`agent_info` or `env_info` for n environments or episodes, or for their players."""
        if name == "agent_info" and self._n_players:
            n, unit = n * self._n_players, "row"
        return per_row(name, info, n, unit)

    def _submit(self, whole: Request, rows: list[Array], info: Arrays) -> None:
        """Split a request for the whole batch between the workers, and send it.

        Call it under `uninterrupted`, together with whatever records that it was sent.
        """
        dispatcher, size = self._open(), max(self._n_players, 1)
        job = Job(rows={}, requests={}, info={})
        for worker, share in enumerate(rows):
            if not len(share):
                continue
            own = job.rows[worker] = share
            if size > 1:  # each game has a row for each of its players
                own = job.rows[worker] = (size * share[:, None] + np.arange(size)).ravel()
            job.requests[worker] = whole._replace(
                seeds=[whole.seeds[row] for row in share.tolist()],
                agent_info={key: values[own] for key, values in whole.agent_info.items()},
                env_info={key: values[share] for key, values in whole.env_info.items()},
            )
        info = {f"env_info/{key}": values for key, values in whole.env_info.items()} | info
        info["policy_version"] = np.full(len(whole.seeds), dispatcher.policy_version, np.int64)
        if self._n_players:
            info = {key: values.repeat(size, 0) for key, values in info.items()}
            info["player"] = np.tile(np.arange(size, dtype=np.int64), len(whole.seeds))
        job.info = {f"agent_info/{key}": values for key, values in whole.agent_info.items()} | info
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
                    self._start_over()
            raise


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}. Give seconds, 0 or more, or None for no limit.")
