"""Makes the graphs that the workers ask for, and compares each with the eager agent."""

import threading

import torch

from ..core.agent import Agent
from ..core.random_streams import torch_noise
from ..weights.layout import copy_agent
from . import translation
from .graph import Example, Graph, Groups, Session, Signature, Tensors, step_difference
from .refusals import NotCompilable, explained, line_of, summary
from .side_effects import refuse_side_effects
from .step import Step, nudged, with_rows

ONE_AT_A_TIME = threading.Lock()  # torch's exporter has global state
PURE_FORWARD = (
    "Have forward depend on nothing but its arguments, parameters and buffers, and treat each row "
    "on its own, however many there are."
)


class Compiler:
    """Exports `agent` once for each kind of input, for workers of up to `n_rows` environments."""

    def __init__(self, agent: Agent, n_rows: int) -> None:
        self._agent, self.n_rows = copy_agent(agent), n_rows
        self._graphs: dict[Signature, Graph] = {}
        self._random = torch.Generator().manual_seed(0)  # the caller's is left alone

    def graph_for(self, example: Example) -> Graph:
        """The graph for inputs like these. Raises `ValueError` if no faithful one can be made."""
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
        captured = refuse_side_effects(
            step.agent, lambda: _first_step(step, inputs), lambda: self._try_other(step, inputs)
        )
        values, checksums = captured.values(), captured.checksums()
        self._draws = step.draws(inputs)
        inputs |= self._noise(self.n_rows)

        try:
            program, n_rows = translation.trace(step, inputs, max_rows=self.n_rows), None
        except NotCompilable:  # some code, such as len(tensor), fixes the number of rows
            program, n_rows = translation.trace(step, inputs, max_rows=None), self.n_rows
        outputs = list(step(inputs))
        model = translation.translate(program, list(inputs), outputs)
        tensors = (
            *step.named_parameters(remove_duplicate=False),
            *step.named_buffers(remove_duplicate=False),
        )
        used, weights, constants = translation.take_out_weights(
            model, {name for name, _ in tensors}
        )
        # What forward computes anew at each step, as weight_norm does, is no constant of the graph.
        now = captured.values()
        built_in = {
            path: checksum
            for path, checksum in captured.checksums().items()
            if checksums.get(path) == checksum and values[path] is now[path]
        }
        graph = Graph(
            example.signature, translation.as_bytes(model), tuple(used), tuple(outputs), self._draws,
            tuple(weights), tuple(constants), n_rows, built_in,
        )  # fmt: skip
        session = Session(graph, n_threads=1)
        # As it is, then with other weights and inputs, and on fewer rows.
        sizes = sorted({self.n_rows, max(self.n_rows - 1, 1), 1}, reverse=True)
        for n, changed in [(self.n_rows, False), *((n, True) for n in sizes)]:
            if trial := self._trial(example.inputs, n, changed):
                agent, inputs = trial
                with translation.running(model):
                    session.load(agent)
                    results = session.run(_as_groups(inputs), n)
                if difference := step_difference(agent, inputs, results):
                    raise NotCompilable(None, difference, PURE_FORWARD)
        return graph

    def _trial(self, example: Groups, n: int, changed: bool) -> tuple[Agent, Tensors] | None:
        """An agent and inputs of n rows to compare on, unless it does not take made-up ones."""
        agent, inputs = copy_agent(self._agent), with_rows(example, n)
        if not changed:
            return agent, inputs | self._noise(n)
        try:
            # In place, since what the agent's own load_state_dict does is for a worker to follow.
            weights = agent.state_dict()
            for name, tensor in nudged(weights, self._random).items():
                weights[name].copy_(tensor)
            inputs = nudged(inputs, self._random) | self._noise(n)
            Step(agent)(inputs)
        except Exception:
            return None
        return agent, inputs

    def _try_other(self, step: Step, inputs: Tensors) -> None:
        try:
            step(nudged(inputs, self._random))
        except Exception:
            step(inputs)

    def _noise(self, n: int) -> Tensors:
        return {
            f"noise/{key}": torch.from_numpy(torch_noise(kind, (n, *shape), self._random))
            for key, kind, shape in self._draws
        }


def _first_step(step: Step, inputs: Tensors) -> None:
    """A worker has taken this step without an error, but its agent had been through more."""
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
