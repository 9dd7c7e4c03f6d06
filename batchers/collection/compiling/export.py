"""From an agent's step to an ONNX model whose weights can be swapped. Importing this is slow."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from onnxscript import ir, optimizer

from ...agent import Agent
from .refusals import Line, is_agents_code, line_of, refusal
from .step import Step, Tensors


def trace(step: Step, inputs: Tensors, max_rows: int | None) -> torch.export.ExportedProgram:
    """The torch operations of one step: for up to `max_rows`, or for as many as `inputs` has."""
    rows = {0: torch.export.Dim("n", max=max_rows)} if max_rows else None
    try:
        with _quiet(), contextlib.redirect_stderr(io.StringIO()):
            shapes = (dict.fromkeys(inputs, rows),)
            return torch.export.export(step, (inputs,), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            cause = "Python reads a tensor's value here, so a graph would hold one branch only."
            remedy = "Compute both branches for every row, and choose with torch.where."
        else:
            cause = f"torch cannot trace this line ({_summary(error)})."
            remedy = "Compute with torch's operations on tensors alone, without NumPy or .tolist()."
        raise refusal(step.agent, line_of(error), cause, remedy) from error


def translate(
    agent: Agent, program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]
) -> ir.Model:
    """`program` in ONNX's operations. Unoptimised, it keeps the names of the agent's tensors."""
    try:
        with _quiet():
            exported = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, optimize=False, verbose=False,
                dynamo=True,
            )  # fmt: skip
    except Exception as error:
        raise unsupported(agent, *_failed_operation(error)) from error
    assert exported is not None
    return exported.model


def take_out_weights(model: ir.Model, names: set[str]) -> tuple[list[str], list[str], list[str]]:
    """Remove the values of the agent's tensors from `model`, and the inputs that it does not use.

    Returns:
        The inputs that are left, the tensors that have become inputs, and those that are now
        constants to be given when a session is made.
    """
    graph = model.graph
    optimizer.remove_unused_nodes(model)
    tensors = [graph.initializers.pop(name) for name in list(graph.initializers) if name in names]
    for tensor in tensors:  # as inputs, so that no value of today's is folded into the graph
        tensor.const_value = None
        graph.inputs.append(tensor)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)

    inputs, weights, constants = [], [], []
    values: list[Any] = list(graph.inputs)
    for value in values:
        if not value.uses():
            graph.inputs.remove(value)
        elif value.name not in names:
            inputs.append(value.name)
        elif all(use.node.op_type != "Conv" for use in value.uses()):
            weights.append(value.name)
        else:
            graph.inputs.remove(value)
            value.const_value = ir.ExternalTensor(
                "weights", 0, None, value.dtype, shape=value.shape, name=value.name
            )
            graph.register_initializer(value)
            constants.append(value.name)
    return inputs, weights, constants


def as_bytes(model: ir.Model) -> bytes:
    """What ONNX Runtime reads."""
    return bytes(ir.to_proto(model).SerializeToString())


def stack_of(model: ir.Model, error: Exception) -> str:
    """The Python stack that made the node of `model` that an error of ONNX Runtime names."""
    words = set(re.findall(r"\w+", str(error)))
    nodes = (node for node in model.graph if node.name in words)
    return "".join(node.metadata_props.get("pkg.torch.onnx.stack_trace", "") for node in nodes)


def unsupported(agent: Agent, stack: str, error: BaseException) -> ValueError:
    """The refusal for an operation that ONNX lacks. `stack` is the one that made it, as text."""
    lines: list[Line] = [(f, int(n)) for f, n in re.findall(r'File "(.*)", line (\d+)', stack)]
    own = [line for line in lines if is_agents_code(line[0])]
    return refusal(
        agent, own[-1] if own else None, f"ONNX cannot do this operation ({_summary(error)}).",
        "Write it with more common operations, on float32 and int64 tensors.",
    )  # fmt: skip


def _failed_operation(error: BaseException) -> tuple[str, BaseException]:
    """The Python stack that made the operation that could not be translated, and the reason.

    The error names the operation, but only the exporter's own variables say where it came from.
    """
    stack = ""
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                stack = node.meta.get("stack_trace") or stack
        if error.__cause__ is None:
            return stack, error
        error = error.__cause__


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300].rstrip('.')}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns about its own affairs, which a user can do nothing about."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
