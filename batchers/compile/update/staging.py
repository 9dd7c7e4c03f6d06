"""Translates a recorded update to one ONNX model per stage. This is slow to import."""

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, fx, nn

from .. import cache, onnx_runtime, translation
from .decompositions import DECOMPOSITIONS
from .recorder import UpdateRecorder


def export(recorder: UpdateRecorder) -> cache.Entry:
    """The stages' models, described by the shape and dtype of each value that they output."""
    inputs = {name: tensor.detach().clone() for name, tensor in recorder.inputs.items()}
    with torch.no_grad():
        program = translation.trace(_Recorded(recorder), inputs, max_rows=None)
        model = translation.translate(program, list(inputs), list(recorder.outputs), DECOMPOSITIONS)
    translation.simplify(model)
    stages = _split(model.graph, len(recorder.stages))
    models = [
        translation.as_bytes(ir.Model(graph, ir_version=10)) if graph else b"" for graph in stages
    ]
    with translation.running(model):
        for each in filter(None, models):
            onnx_runtime.open_session(each)
    outputs = [value for graph in stages if graph for value in graph.outputs]
    layouts: dict[Any, Any] = {value.name: (value.shape, value.dtype) for value in outputs}
    return cache.Entry(models, {k: (s.numpy(), t.numpy().name) for k, (s, t) in layouts.items()})


class _Recorded(nn.Module):
    """Runs the recorded operations, and leaves its inputs as they are."""

    def __init__(self, recorder: UpdateRecorder) -> None:
        super().__init__()
        graph = fx.Graph()
        nodes: dict[fx.Node, fx.Node] = {}
        graph.graph_copy(recorder.graph, nodes)
        graph.output([nodes[node] for node, _ in recorder.outputs.values()])
        graph.eliminate_dead_code()
        self._graph, self._written = graph, recorder.changing_inputs()

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        inputs = {name: x.clone() if name in self._written else x for name, x in inputs.items()}
        values = {node: inputs[node.name] for node in self._graph.find_nodes(op="placeholder")}
        with fx.traceback.preserve_node_meta():  # so that an error can name the user's line
            return fx.Interpreter(self, graph=self._graph).run(initial_env=values)


def _split(graph: ir.Graph, n_stages: int) -> list[ir.Graph | None]:
    """Put each node in the first stage that needs it. An output's name begins with its stage."""
    for i, value in enumerate(graph.outputs):
        if value.producer() is None:  # it is a constant
            copy = graph.outputs[i] = ir.node("Identity", [value], graph=graph).outputs[0]
            name, value.name = value.name, f"constant{i}"
            copy.name, copy.shape, copy.type = name, value.shape, value.type
    stage_of: dict[ir.Value, int] = {}
    reads: list[dict[ir.Value, None]] = [{} for _ in range(n_stages)]
    for stage in range(n_stages):
        pending = [value for value in graph.outputs if str(value.name).startswith(f"{stage}/")]
        seen = set(pending)
        while pending:
            value = pending.pop()
            node = value.producer()
            # A later stage computes a value again if it is a constant or has no known layout.
            is_passed_on = value in graph.outputs or (node and node.inputs and _has_layout(value))
            if value.is_graph_input() or (
                is_passed_on and stage_of.setdefault(value, stage) < stage
            ):
                reads[stage][value] = None
            elif node:
                pending += [
                    each for each in dict.fromkeys(node.inputs) if each and each not in seen
                ]
                seen.update(pending)
    needed = {*graph.outputs, *(value for each in reads for value in each)}
    writes = [[v for v, at in stage_of.items() if at == k and v in needed] for k in range(n_stages)]
    return [
        ir.convenience.extract(graph, list(inputs), outputs) if outputs else None
        for inputs, outputs in zip(reads, writes, strict=True)
    ]


def _has_layout(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    is_alone = (node := value.producer()) is not None and len(node.outputs) == 1
    return is_tensor and is_alone and value.shape is not None and value.shape.is_static()
