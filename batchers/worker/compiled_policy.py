"""The agent's part of a step, run in ONNX Runtime when `compile=True`.

An ONNX graph is exported for particular input keys, shapes and dtypes, and only a worker knows
them: an environment's info entries first appear when it is reset, and each request may bring
different `agent_info`. But the exporter is large, so it runs in the caller, once for all workers. A
worker that meets new inputs therefore pauses and sends them to the caller as an example. The caller
exports a graph, and sends the request again with the graph attached.

A graph is checked for as long as it runs, in two ways. The Python values that it holds as constants
are compared with the agent's whenever other code may have changed them. And its first
`FIRST_CHECKS` steps, then one step in every `CHECK_EVERY`, are repeated in eager PyTorch, on copies
of the inputs and with the same noise. The graph's result is always the one that is used, so the
checks never change a batch.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from ..compile import onnx_runtime
from ..compile.captured import Captured
from ..compile.graph import (
    Example,
    Graph,
    Groups,
    Session,
    Signature,
    Tensors,
    as_tensors,
    step_difference,
)
from ..core.random_streams import Streams
from ..data.arrays import Arrays
from ..data.schema import Schema, columns_of
from ..distributions import check_choice
from .agent_checks import AgentChecks
from .eager_policy import Policy
from .messages import Request, Setup
from .record import Record

FIRST_CHECKS = 16
CHECK_EVERY = 1009  # a prime, so that checks reach every time step of a segment or an episode


class Paused(Exception):
    """Raised when no graph fits a step's inputs. Nothing has changed, so the step can be redone."""

    def __init__(self, example: Example) -> None:
        self.example = example


class CompiledPolicy(Policy):
    """Runs `forward` as a graph. `initial_state` and the loading of weights stay in PyTorch."""

    def __init__(self, setup: Setup, checks: AgentChecks, streams: Streams) -> None:
        super().__init__(setup, checks, streams)
        onnx_runtime.load()  # now, so that the import overlaps with the caller's work
        self._n_threads = setup.n_threads
        self.sessions: dict[Signature, Session] = {}
        self._up_to_date_session: Session | None = None  # the one that has the latest weights
        self._schema: Schema | None = None  # the schema that `_session` was chosen for
        # The agent's state after the last step: the session's output arrays, and tensors that share
        # their memory.
        self._state_arrays: Arrays = {}
        self._state: dict[str, Tensor] = {}
        self._captured: dict[Signature, Captured] = {}  # the Python values that `forward` reads
        # The checksums of those values after the last eager step.
        self._checksums: dict[Signature, dict[str, int]] = {}
        self._n_steps = 0  # steps since the last graph was added
        # Whether other code, such as `initial_state`, has run on the agent since the last step.
        self._may_have_changed = True

    def add(self, graph: Graph) -> None:
        """Use `graph` for the inputs that it was exported for."""
        if graph.signature not in self.sessions:
            self.sessions[graph.signature] = Session(graph, self._n_threads)
            self._n_steps = 0

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._up_to_date_session = None
        super().load(weights)

    def begin(self, request: Request) -> None:
        super().begin(request)
        self._schema = None

    def act(self, record: Record) -> None:
        if record.starting:
            self._start(record)
        if record.schema is not self._schema:
            self._choose_session(record)
        is_checked = self._n_steps < FIRST_CHECKS or self._n_steps % CHECK_EVERY == 0
        self._n_steps += 1
        if self._may_have_changed or is_checked:
            self._sync_with_agent()
        n, session, streams = len(record.envs), self._session, self._streams
        inputs = self._inputs(record)
        streams.begin_draws()
        noise = inputs["noise"] = {}
        for key, kind, shape in session.graph.draws:
            noise[key] = streams.draw(kind, (n, *shape))
        copies = as_tensors(inputs) if is_checked else None  # `run` overwrites the state

        try:
            results = session.run(inputs, n)
        except Exception as error:  # ONNX Runtime's errors share no base class
            self._try_eager_step(record)  # raises the agent's clearer error, if it has one
            raise self._compile_error(
                f"ONNX Runtime failed where PyTorch does not: {error}"
            ) from error
        streams.advance()
        if "scores" in results:
            for key, scores in results["scores"].items():
                check_choice(scores, results.get("mask", {}).get(key))
        if copies is not None:
            self._check(copies, results)
        record.write_output(results["output"])
        if record.state:
            if results["next_state"] is not self._state_arrays:  # the session has new buffers
                self._state_arrays = results["next_state"]
                self._state = {k: torch.from_numpy(v) for k, v in self._state_arrays.items()}
            record.state = self._state

    def _initial_state(self, record: Record, first_draw: int) -> dict[str, Tensor]:
        self._may_have_changed = True
        return super()._initial_state(record, first_draw)

    def _check(self, inputs: Tensors, results: Groups) -> None:
        """Raise unless the eager agent gives the same `results` as the graph on these `inputs`."""
        if difference := step_difference(self._agent, inputs, results):
            raise self._compile_error(
                f"{difference} Make forward depend only on its arguments, parameters and buffers. "
                "If it already does, ONNX computes one of its operations differently."
            )
        signature = self._session.graph.signature
        if not (captured := self._captured[signature]).unchanged():  # forward has filled a cache
            self._checksums[signature] = captured.checksums()
            self._require_traced_values()

    def _sync_with_agent(self) -> None:
        """Rebind the parameters and buffers that were reassigned. Raise for any other change."""
        self._may_have_changed, session = False, self._session
        if not self._captured[session.graph.signature].unchanged() or session.is_stale():
            self._require_traced_values()
            self._bind_weights(moved=True)

    def _require_traced_values(self) -> None:
        """Raise if a Python value that `forward` reads differs from the constant in the graph."""
        graph = self._session.graph
        captured = self._captured[graph.signature]
        now = captured.checksums()
        traced = {path: value for path, value in graph.captured.items() if path in now}
        for path, value in (self._checksums[graph.signature] | traced).items():
            if now.get(path) != value:
                raise self._compile_error(
                    f'forward reads "{path}", which has changed, but a graph keeps its first '
                    "value. Give it as agent_info, keep it in the state, or register it as a "
                    "buffer."
                )
        captured.remember()

    def _bind_weights(self, moved: bool) -> None:
        self._session.load(self._agent, moved)
        self._up_to_date_session = self._session

    def _compile_error(self, reason: str) -> ValueError:
        name = type(self._agent).__name__
        return ValueError(f"{name} cannot be compiled: {reason} Or leave compile=True out.")

    def _try_eager_step(self, record: Record) -> None:
        """Run `forward` in PyTorch on a copy of the state, and discard the result."""
        self._forward(record, {key: rows.clone() for key, rows in (record.state or {}).items()})

    def _inputs(self, record: Record) -> Groups:
        inputs: Groups = {"state": {}, "observation": record.observation, "agent_info": {}}
        if record.state is self._state:
            inputs["state"] = self._state_arrays
        elif record.state:  # an episode has started, or an environment has left the batch
            inputs["state"] = {key: tensor.numpy() for key, tensor in record.state.items()}
        for key, values in self._agent_info.items():
            inputs["agent_info"][key] = values[record.row]
        return inputs

    def _choose_session(self, record: Record) -> None:
        signature = record.schema.observed, columns_of(self._agent_info)
        if signature not in self.sessions:
            self._try_eager_step(record)  # so that an invalid output raises its usual error
            inputs = self._inputs(record).items()
            copies = {group: {k: v.copy() for k, v in part.items()} for group, part in inputs}
            raise Paused(Example(signature, copies))
        self._session = self.sessions[signature]
        if signature not in self._captured:
            step = functools.partial(self._try_eager_step, record)
            captured = self._captured[signature] = Captured(self._agent, step)
            self._checksums[signature] = captured.checksums()
            self._require_traced_values()
        if self._up_to_date_session is not self._session:
            self._bind_weights(moved=not self._weight_loader.in_place)
        self._schema, self._may_have_changed = record.schema, True
