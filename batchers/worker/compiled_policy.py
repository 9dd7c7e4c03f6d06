"""The agent's side of a step, in ONNX Runtime: `compile=True`.

A graph is made for certain inputs, and these are known only here: an environment shows its info
entries when it is reset, and each request may bring other `agent_info`. But the exporter is large,
so it runs in the caller, once for all workers. A worker that meets new inputs therefore pauses,
and sends them to the caller as an example. The request then comes again, with the graph.

A graph is checked for as long as it runs. The Python values that it holds as constants are compared
with the agent's whenever other code has had the chance to change them. Its first steps, and one in
`CHECK_EVERY` after those, are also taken eagerly, on copies and with the same noise. The graph's
result is always the one that is used, so the checks never change a batch.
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
CHECK_EVERY = 1009  # a prime, so that the checks fall on every step of a segment or an episode


class Paused(Exception):
    """A step needs a graph for these inputs. Nothing has changed, so it can be taken later."""

    def __init__(self, example: Example) -> None:
        self.example = example


class CompiledPolicy(Policy):
    """Runs `forward` as a graph. `initial_state` and the loading of weights stay in PyTorch."""

    def __init__(self, setup: Setup, checks: AgentChecks, streams: Streams) -> None:
        super().__init__(setup, checks, streams)
        onnx_runtime.load()  # now, while the caller is busy importing the exporter
        self._n_threads = setup.n_threads
        self.sessions: dict[Signature, Session] = {}
        self._loaded: Session | None = None  # the session that has the latest weights
        self._schema: Schema | None = None  # what the session in use was chosen for
        # The state that the last step gave, as the session's arrays and as tensors that view them.
        self._state_arrays: Arrays = {}
        self._state: dict[str, Tensor] = {}
        self._captured: dict[Signature, Captured] = {}  # the Python values that `forward` reads
        self._checksums: dict[Signature, dict[str, int]] = {}  # theirs after the last eager step
        self._n_steps = 0  # since the last graph came
        self._may_have_changed = True  # whether other code has had the agent since the last step

    def add(self, graph: Graph) -> None:
        """Use `graph` for the inputs that it was made for."""
        if graph.signature not in self.sessions:
            self.sessions[graph.signature] = Session(graph, self._n_threads)
            self._n_steps = 0

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._loaded = None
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
            self._follow_agent()
        n, session, streams = len(record.envs), self._session, self._streams
        inputs = self._inputs(record)
        streams.begin_draws()
        noise = inputs["noise"] = {}
        for key, kind, shape in session.graph.draws:
            noise[key] = streams.draw(kind, (n, *shape))
        copies = as_tensors(inputs) if is_checked else None  # the run overwrites the state

        try:
            results = session.run(inputs, n)
        except Exception as error:  # ONNX Runtime's errors have no common class
            self._step_on_copies(record)  # the agent's own error says more, if it has one
            raise self._refusal(f"ONNX Runtime failed where PyTorch does not: {error}") from error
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

    def _initial_state(self, record: Record) -> dict[str, Tensor]:
        self._may_have_changed = True
        return super()._initial_state(record)

    def _check(self, inputs: Tensors, results: Groups) -> None:
        """Raise unless the agent, given the graph's `inputs`, gives its `results`."""
        if difference := step_difference(self._agent, inputs, results):
            raise self._refusal(
                f"{difference} Have forward depend on nothing but its arguments, parameters and "
                "buffers. If it does, ONNX computes one of its operations differently."
            )
        signature = self._session.graph.signature
        if not (captured := self._captured[signature]).unchanged():  # forward has filled a cache
            self._checksums[signature] = captured.checksums()
            self._require_traced_values()

    def _follow_agent(self) -> None:
        """Bind the parameters and buffers that have been assigned anew. Refuse any other change."""
        self._may_have_changed, session = False, self._session
        if not self._captured[session.graph.signature].unchanged() or session.is_stale():
            self._require_traced_values()
            self._bind_weights(moved=True)

    def _require_traced_values(self) -> None:
        """Raise if a Python value that `forward` reads is not the one that the graph holds."""
        graph = self._session.graph
        captured = self._captured[graph.signature]
        now = captured.checksums()
        traced = {path: value for path, value in graph.captured.items() if path in now}
        for path, value in (self._checksums[graph.signature] | traced).items():
            if now.get(path) != value:
                raise self._refusal(
                    f'forward reads "{path}", which has changed, but a graph keeps its first '
                    "value. Give it as agent_info, keep it in the state, or register it as a "
                    "buffer."
                )
        captured.remember()

    def _bind_weights(self, moved: bool) -> None:
        self._session.load(self._agent, moved)
        self._loaded = self._session

    def _refusal(self, reason: str) -> ValueError:
        name = type(self._agent).__name__
        return ValueError(f"{name} cannot be compiled: {reason} Or leave compile=True out.")

    def _step_on_copies(self, record: Record) -> None:
        self._forward(record, {key: rows.clone() for key, rows in (record.state or {}).items()})

    def _inputs(self, record: Record) -> Groups:
        inputs: Groups = {"state": {}, "observation": record.observation, "agent_info": {}}
        if record.state is self._state:
            inputs["state"] = self._state_arrays
        elif record.state:  # an episode has started, or a row has left
            inputs["state"] = {key: tensor.numpy() for key, tensor in record.state.items()}
        for key, values in self._agent_info.items():
            inputs["agent_info"][key] = values[record.row]
        return inputs

    def _choose_session(self, record: Record) -> None:
        signature = record.schema.observed, columns_of(self._agent_info)
        if signature not in self.sessions:
            self._step_on_copies(record)  # so that a broken contract gets its usual error
            inputs = self._inputs(record).items()
            copies = {group: {k: v.copy() for k, v in part.items()} for group, part in inputs}
            raise Paused(Example(signature, copies))
        self._session = self.sessions[signature]
        if signature not in self._captured:
            step = functools.partial(self._step_on_copies, record)
            captured = self._captured[signature] = Captured(self._agent, step)
            self._checksums[signature] = captured.checksums()
            self._require_traced_values()
        if self._loaded is not self._session:
            self._bind_weights(moved=not self._load.in_place)
        self._schema, self._may_have_changed = record.schema, True
