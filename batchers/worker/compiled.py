"""The agent's side of a step, in ONNX Runtime: `compile=True`.

A graph is made for certain inputs, and these are known only here: an environment shows its info
entries when it is reset, and each request may bring other `agent_info`. But the exporter is large,
so it runs in the caller, once for all workers. A worker that meets new inputs therefore pauses,
and sends them to the caller as an example. The request then comes again, with the graph.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .. import onnx_runtime
from ..data.arrays import Arrays
from ..data.schema import Schema, columns_of
from ..distributions import check_choice
from ..streams import Streams
from .checks import AgentChecks
from .graph import Graph, Groups, Session, Signature
from .messages import Example, Request, Setup
from .policy import Policy
from .record import Record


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

    def add(self, graph: Graph) -> None:
        """Use `graph` for the inputs that it was made for."""
        if graph.signature not in self.sessions:
            self.sessions[graph.signature] = Session(graph, self._n_threads)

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
        n, session, streams = len(record.envs), self._session, self._streams
        inputs = self._inputs(record)
        streams.begin_draws()
        noise = inputs["noise"] = {}
        for key, kind, shape in session.graph.draws:
            noise[key] = streams.draw(kind, (n, *shape))
        streams.advance()

        results = session.run(inputs, n)
        if "scores" in results:
            for key, scores in results["scores"].items():
                check_choice(scores, results.get("mask", {}).get(key))
        record.write_output(results["output"])
        if record.state:
            if results["next_state"] is not self._state_arrays:  # the session has new buffers
                self._state_arrays = results["next_state"]
                self._state = {k: torch.from_numpy(v) for k, v in self._state_arrays.items()}
            record.state = self._state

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
            # One eager step on copies, so that a broken contract gets its usual error.
            state = {key: tensor.clone() for key, tensor in (record.state or {}).items()}
            self._forward(record, state)
            inputs = self._inputs(record).items()
            copies = {group: {k: v.copy() for k, v in part.items()} for group, part in inputs}
            raise Paused(Example(signature, copies))
        self._session = self.sessions[signature]
        if self._loaded is not self._session:
            self._session.load(self._agent, moved=not self._load.in_place)
            self._loaded = self._session
        self._schema = record.schema
