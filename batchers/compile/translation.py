"""Translates a module into an ONNX model whose weights can be replaced. This is slow to import.

Nothing here is specific to agents. Code that cannot be translated raises `NotCompilable`.
"""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from .decompositions import decomposition_table, translation_table
from .kernels import cast_to_supported_dtypes, keep_branches_in_order
from .reachable import is_user_code
from .refusals import Line, NotCompilable, line_of, summary


def trace(
    module: nn.Module, inputs: dict[str, Tensor], max_rows: int | None
) -> torch.export.ExportedProgram:
    """Trace `module(inputs)` for up to `max_rows` rows, or with `None` for a fixed batch size."""
    rows = {0: torch.export.Dim("n", max=max_rows)} if max_rows else None
    try:
        with _quiet(), contextlib.redirect_stderr(io.StringIO()):
            shapes = (dict.fromkeys(inputs, rows),)
            return torch.export.export(module, (inputs,), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            cause = "Python reads a tensor's value here, so a graph would hold one branch only."
            remedy = "Compute both branches for every row, and choose with torch.where."
        else:
            cause = f"torch cannot trace this line ({summary(error)})."
            remedy = "Compute with torch's operations on tensors alone, without NumPy or .tolist()."
        raise NotCompilable(line_of(error), cause, remedy) from error


def translate(
    program: torch.export.ExportedProgram,
    inputs: list[str],
    outputs: list[str],
    decompositions: Mapping[Any, Callable[..., Any]] = {},
) -> ir.Model:
    """Translate `program` to ONNX. It is not optimised, so its tensors keep their names.

    The `decompositions` take precedence over the usual ones.
    """
    table = decomposition_table() | dict(decompositions)
    try:
        with _quiet():
            exported = torch.onnx.export(
                program.run_decompositions(table), input_names=inputs,
                output_names=outputs, optimize=False, verbose=False, dynamo=True,
                custom_translation_table=translation_table(),
            )  # fmt: skip
    except Exception as error:
        raise unsupported(*_failed_operation(error)) from error
    assert exported is not None
    return exported.model


def simplify(model: ir.Model) -> None:
    """Fold the constants of `model`, and adapt its nodes to ONNX Runtime's kernels."""
    with _quiet():
        optimizer.fold_constants(model)
        optimizer.remove_unused_nodes(model)
        keep_branches_in_order(model)
        cast_to_supported_dtypes(model)


def take_out_weights(model: ir.Model, names: set[str]) -> tuple[list[str], list[str], list[str]]:
    """Remove the values of the named tensors from `model`, and the inputs that it does not use.

    Returns:
        Three lists of names: the remaining inputs, the tensors that have become inputs, and the
            tensors that have become constants, which must be given when a session is created.
    """
    graph = model.graph
    optimizer.remove_unused_nodes(model)
    tensors = [graph.initializers.pop(name) for name in list(graph.initializers) if name in names]
    # As inputs, their current values cannot be folded into the graph as constants.
    for tensor in tensors:
        tensor.const_value = None
        graph.inputs.append(tensor)
    simplify(model)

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
    """Serialise `model`, without the exporter's notes, which hold file paths and source lines."""
    model = model.clone()
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())


@contextlib.contextmanager
def running(model: ir.Model) -> Iterator[None]:
    """Wrap code that loads or runs `model`, to trace ONNX Runtime's errors to a source line."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        words = set(re.findall(r"\w+", str(error)))
        nodes = (node for node in model.graph if node.name in words)
        stacks = (node.metadata_props.get("pkg.torch.onnx.stack_trace", "") for node in nodes)
        raise unsupported("".join(stacks), error) from error


def unsupported(stack: str, error: BaseException) -> NotCompilable:
    """The error for an operation that ONNX lacks. `stack` is the traceback that created it."""
    lines: list[Line] = [(f, int(n)) for f, n in re.findall(r'File "(.*)", line (\d+)', stack)]
    user_lines = [line for line in lines if is_user_code(line[0])]
    return NotCompilable(
        user_lines[-1] if user_lines else None,
        f"ONNX cannot do this operation ({summary(error)}).",
        "Write it with more common operations, on float32 and int64 tensors.",
    )


def _failed_operation(error: BaseException) -> tuple[str, BaseException]:
    """The Python stack that created the untranslatable operation, and the root cause.

    The error names the operation, but only the exporter's local variables say where it came from.
    """
    stack = ""
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                stack = node.meta.get("stack_trace") or stack
        if error.__cause__ is None:
            return stack, error
        error = error.__cause__


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's logs and warnings, which a user can do nothing about."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
