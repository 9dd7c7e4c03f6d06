"""Adapts a model to ONNX Runtime's kernels, which lack many dtypes, such as float64 for Atan."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnxscript import ir

from . import onnx_runtime

_T = ir.DataType
_FOR_INTEGERS = (_T.INT32, _T.INT64, _T.DOUBLE, _T.FLOAT)
# The dtypes to compute in instead, in order of preference.
_SUBSTITUTES = {
    **dict.fromkeys([_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16], _FOR_INTEGERS),
    **dict.fromkeys([_T.INT32, _T.UINT32, _T.UINT64], _FOR_INTEGERS[1:]),
    _T.INT64: (_T.DOUBLE, _T.FLOAT),
    **dict.fromkeys([_T.FLOAT16, _T.BFLOAT16, _T.DOUBLE], (_T.FLOAT,)),
}


def cast_to_supported_dtypes(model: ir.Model) -> None:
    """Make each node whose dtype has no kernel compute in the nearest dtype that has one."""
    ir.passes.common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    opset = model.opset_imports[""]
    for node in list(model.graph.all_nodes()):
        if node.domain or not node.inputs or node.op_type in ("If", "Loop", "Cast", "Shape"):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        # The operands share a type variable. Indices, axes and conditions have other ones.
        variable = schema.inputs[node.op_type == "Where"].type_str
        operands = _positions_of_type(variable, schema.inputs, node.inputs)
        dtype = node.inputs[operands[0]].dtype  # type: ignore[union-attr]
        if dtype not in _SUBSTITUTES or any(v is not None and not v.dtype for v in node.inputs):
            continue
        # ONNX Runtime would cast float16 itself, but it would not round after each operation.
        for candidate in (*[dtype] * (dtype != _T.FLOAT16), *_SUBSTITUTES[dtype]):
            if _has_kernel(_single_node_model(node, operands, candidate, opset)):
                if candidate != dtype:
                    results = _positions_of_type(variable, schema.outputs, node.outputs)
                    _compute_in(candidate, dtype, node, operands, results)
                break


def keep_branches_in_order(model: ir.Model) -> None:
    """Replace each Not before a Where with an Xor, so that ONNX Runtime cannot fuse the two.

    The fusion swaps the branches of the Where, and only the second branch preserves -0.0.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Not" and any(n.op_type == "Where" for n in node.successors()):
            tape = ir.tape.Tape()
            true = tape.op("Constant", [], {"value": ir.tensor(True)})
            _replace(node, tape, [tape.op("Xor", [node.inputs[0], true])])


def _positions_of_type(variable: str, formals: Sequence[Any], values: Sequence[Any]) -> list[int]:
    """The positions of the `values` of this type. The last formal parameter may be variadic."""
    return [
        i
        for i, value in enumerate(values)
        if value is not None and formals[min(i, len(formals) - 1)].type_str == variable
    ]


def _single_node_model(node: ir.Node, operands: list[int], dtype: ir.DataType, opset: int) -> bytes:
    """A model that contains only `node`, with operands of `dtype`."""
    inputs = [
        value and ir.val(f"x{i}", dtype if i in operands else value.dtype)
        for i, value in enumerate(node.inputs)
    ]
    outputs = [ir.val(f"y{i}") for i in range(len(node.outputs))]
    copy = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs)
    given = [value for value in inputs if value is not None]
    graph = ir.Graph(given, outputs, nodes=[copy], opset_imports={"": opset}, name="probe")
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())


@functools.lru_cache(4096)
def _has_kernel(model: bytes) -> bool:
    """ONNX Runtime has no public list of its kernels, so this asks it to open the model."""
    try:
        onnx_runtime.open_session(model)
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def _compute_in(
    wide: ir.DataType, dtype: ir.DataType, node: ir.Node, operands: list[int], results: list[int]
) -> None:
    """Replace `node` with casts to `wide`, a copy of it, and casts back to `dtype`."""
    tape = ir.tape.Tape()
    inputs = [
        tape.op("Cast", [value], {"to": wide}) if i in operands else value
        for i, value in enumerate(node.inputs)
    ]
    outputs = list(
        tape.op_multi_out(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
    )
    for i in results:
        outputs[i] = tape.op("Cast", [outputs[i]], {"to": dtype})
    _replace(node, tape, outputs)


def _replace(node: ir.Node, tape: ir.tape.Tape, outputs: list[ir.Value]) -> None:
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs, outputs
    )
