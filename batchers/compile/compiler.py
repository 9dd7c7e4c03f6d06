"""Exports the ONNX graphs that the workers ask for, and checks each against the eager agent."""

import contextlib
from types import CodeType
from typing import Any

import torch

from ..core.agent import Agent
from ..core.random_streams import torch_noise
from ..weights.copying import copy_agent
from . import cache
from .captured import Captured, checksum
from .graph import Example, Graph, Groups, Session, Signature, Tensors, step_difference
from .recording import Recorder, view_of
from .refusals import ONE_AT_A_TIME, NotCompilable, explained, line_of, summary
from .side_effects import refuse_side_effects
from .step import Step, nudged, with_rows

PURE_FORWARD = (
    "Make forward depend only on its arguments, parameters and buffers, and have it treat each row "
    "on its own, whatever the batch size."
)


class Compiler:
    """Exports `agent` once for each kind of input, for workers of up to `n_rows` environments."""

    def __init__(self, agent: Agent, n_rows: int) -> None:
        self._agent, self.n_rows = copy_agent(agent), n_rows
        self._graphs: dict[Signature, Graph] = {}
        self._generator = torch.Generator().manual_seed(0)  # leaves the caller's global RNG alone

    def graph_for(self, example: Example) -> Graph:
        """The graph for inputs like these. Raises `ValueError` if none can match the agent."""
        if example.signature not in self._graphs:
            with (
                explained(self._agent, "compiled", "Or leave compile=True out."),
                ONE_AT_A_TIME,
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                self._graphs[example.signature] = self._compile(example)
        return self._graphs[example.signature]

    def _compile(self, example: Example) -> Graph:
        step = Step(copy_agent(self._agent))
        inputs = with_rows(example.inputs, self.n_rows)
        # This also returns the Python values that `forward` reads, which a graph holds fixed.
        captured = refuse_side_effects(
            step.agent,
            lambda: _first_step(step, inputs),
            lambda: self._step_on_other_inputs(step, inputs),
        )
        values, checksums = captured.values(), captured.checksums()
        self._draws = step.draws(inputs)
        inputs |= self._noise(self.n_rows)
        key = _cache_key(step, inputs, captured)
        # A value that `forward` recomputes at every step, as weight_norm does, is not a constant of
        # the graph.
        now = captured.values()
        constants = {
            path: checksum
            for path, checksum in captured.checksums().items()
            if checksums.get(path) == checksum and values[path] is now[path]
        }

        def checked(entry: cache.Entry, running: Any = contextlib.nullcontext) -> Graph:
            names = {field: tuple(part) for field, part in entry.description["names"].items()}
            graph = Graph(
                signature=example.signature, model=entry.models[0], draws=self._draws,
                n_rows=entry.description["n_rows"], captured=constants, **names,
            )  # fmt: skip
            self._compare(graph, example.inputs, running)
            return graph

        if entry := cache.load(key):
            with contextlib.suppress(Exception):  # a new export then shows what is wrong
                return checked(entry)
        entry, running = self._export(step, inputs)
        graph = checked(entry, running)
        cache.store(key, entry)
        return graph

    def _export(self, step: Step, inputs: Tensors) -> tuple[cache.Entry, Any]:
        """The graph, and a context manager that traces its errors to the user's line."""
        from . import translation

        # The graph takes any number of rows if it can be traced so, and else exactly `fixed_rows`.
        try:
            program, fixed_rows = translation.trace(step, inputs, max_rows=self.n_rows), None
        except NotCompilable:  # some code, such as len(tensor), makes the batch size a constant
            program, fixed_rows = translation.trace(step, inputs, max_rows=None), self.n_rows
        outputs = list(step(inputs))
        model = translation.translate(program, list(inputs), outputs)
        used, weights, conv_weights = translation.take_out_weights(model, set(_weights(step)))
        names = {"inputs": used, "outputs": outputs, "weights": weights, "constants": conv_weights}
        entry = cache.Entry([translation.as_bytes(model)], {"names": names, "n_rows": fixed_rows})
        return entry, lambda: translation.running(model)

    def _compare(self, graph: Graph, example: Groups, running: Any) -> None:
        """Compare on the example, then with perturbed weights and inputs, and on fewer rows."""
        session = Session(graph, n_threads=1)
        sizes = sorted({self.n_rows, max(self.n_rows - 1, 1), 1}, reverse=True)
        for n, perturb in [(self.n_rows, False), *((n, True) for n in sizes)]:
            if trial := self._trial(example, n, perturb):
                agent, inputs = trial
                with running():
                    session.load(agent)
                    results = session.run(_as_groups(inputs), n)
                if difference := step_difference(agent, inputs, results):
                    raise NotCompilable(None, difference, PURE_FORWARD)

    def _trial(self, example: Groups, n: int, perturb: bool) -> tuple[Agent, Tensors] | None:
        """An agent and n rows of inputs to compare on, or `None` if the agent raises on them."""
        agent, inputs = copy_agent(self._agent), with_rows(example, n)
        if not perturb:
            return agent, inputs | self._noise(n)
        try:
            # This avoids `load_state_dict`, since the workers check what a custom one does.
            weights = agent.state_dict()
            for name, tensor in nudged(weights, self._generator).items():
                weights[name].copy_(tensor)
            inputs = nudged(inputs, self._generator) | self._noise(n)
            Step(agent)(inputs)
        except Exception:
            return None
        return agent, inputs

    def _step_on_other_inputs(self, step: Step, inputs: Tensors) -> None:
        """A step on perturbed inputs, if the agent takes them, so that a stored input changes."""
        try:
            step(nudged(inputs, self._generator))
        except Exception:
            step(inputs)

    def _noise(self, n: int) -> Tensors:
        return {
            f"noise/{key}": torch.from_numpy(torch_noise(kind, (n, *shape), self._generator))
            for key, kind, shape in self._draws
        }


def _cache_key(step: Step, inputs: Tensors, captured: Captured) -> str:
    """A key that changes with anything that the exported graph depends on.

    A recording shows what the step computes on this number of rows. The executed code, and the
    Python values that it reads, decide what it computes on any other number.
    """
    names = {view_of(tensor): name for name, tensor in (_weights(step) | inputs).items()}
    with Recorder() as recorder:
        outputs = step(inputs)
    results = {name: recorder.node_of(tensor).name for name, tensor in outputs.items()}
    # Any other tensor is a constant of the graph.
    read = [names.get(view_of(x)) or checksum(x, sample=None) for x in recorder.inputs.values()]
    layout = [(name, x.dtype, x.shape) for name, x in (_weights(step) | inputs).items()]
    code = list(map(_instructions, captured.reachable.code))
    return cache.key_for(recorder.text(), results, read, layout, code, captured.checksums())


def _instructions(code: CodeType) -> tuple[Any, ...]:
    numbers = [value for value in code.co_consts if isinstance(value, int | float | tuple)]
    return code.co_code, code.co_names, numbers


def _weights(step: Step) -> Tensors:
    parameters = dict(step.named_parameters(remove_duplicate=False))
    return parameters | dict(step.named_buffers(remove_duplicate=False))


def _first_step(step: Step, inputs: Tensors) -> None:
    """Take a step, and explain a failure.

    A worker has already taken this step without an error. But `initial_state`, and perhaps
    `load_state_dict`, had been called on the worker's agent, and not on this one.
    """
    try:
        step(inputs)
    except Exception as error:
        raise NotCompilable(
            line_of(error), f"forward fails on the agent as it was given ({summary(error)}).",
            "Create in __init__ whatever initial_state or load_state_dict adds to the agent.",
        ) from error  # fmt: skip


def _as_groups(tensors: Tensors) -> Groups:
    groups: Groups = {}
    for name, tensor in tensors.items():
        group, _, key = name.partition("/")
        groups.setdefault(group, {})[key] = tensor.numpy()
    return groups
