"""Every common operation gives torch's values in a graph, on edge values and in each dtype."""

import re

import pytest
import torch
from torch import nn

from batchers.compile import onnx_runtime, translation
from tests.compiling import operations

pytestmark = pytest.mark.compiled
DTYPES = "float32 float64 float16 int64 int32 int16 int8 uint8 bool"
# These subtract nearly equal numbers, so only their absolute error is small.
CANCELLING = r"erfc|gelu|tanhshrink|sinc|instance_norm|^[^x]*$|\bz\b|image"


class Evaluates(nn.Module):
    def __init__(self, expressions):
        super().__init__()
        self.expressions = expressions

    def forward(self, tensors):
        names, results = operations.names(tensors), {}
        for expression in self.expressions:
            result = eval(expression, names)
            for i, part in enumerate(result if isinstance(result, tuple) else [result]):
                results[f"{expression} #{i}"] = part.clone()
        return results


def compiled(module, inputs, max_rows=None):
    model = translation.translate(
        translation.trace(module, inputs, max_rows), list(inputs), list(module(inputs))
    )
    translation.simplify(model)
    session = onnx_runtime.load().InferenceSession(translation.as_bytes(model))
    return lambda tensors: session.run(None, {key: rows.numpy() for key, rows in tensors.items()})


def tolerances(name, dtype):
    """The relative and absolute tolerances. Small results must have the right digits too."""
    if dtype == torch.float16:
        return 1e-2, 1e-2
    # Near 20,000, float32 has only 3 digits after the decimal point.
    if "far" in name and dtype == torch.float32:
        return 1e-4, 5e-3
    return 1e-4, 1e-4 if re.search(CANCELLING, name) else 1e-30


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_operation_on_edge_values(dtype):
    dtype = getattr(torch, dtype)
    module, inputs = Evaluates(operations.expressions(dtype)), operations.inputs(dtype)
    # A dynamic batch size is slower to trace, and is translated the same way in every dtype.
    results = compiled(module, inputs, 4096 if dtype == torch.float32 else None)(inputs)
    wrong = []
    for (name, expected), found in zip(module(inputs).items(), results, strict=True):
        found = torch.from_numpy(found)
        assert (name, found.dtype, found.shape) == (name, expected.dtype, expected.shape)
        same = found == expected
        if expected.is_floating_point():
            same = found.isclose(expected, *tolerances(name, dtype), equal_nan=True)
        if not same.all():
            wrong.append(f"{name}: {found[~same][:3].tolist()} for {expected[~same][:3].tolist()}")
    assert not wrong, "\n".join(wrong)


def test_an_index_that_torch_refuses_fails_in_a_graph_too():
    uses = operations.lines("""
        F.embedding(index[:, 0], weight); F.one_hot(index[:, 1], 4); z.gather(1, index[:, 2:3])
        z.scatter(1, index[:, 3:4], 1.0); weight.index_select(0, index[:, 4])
        z.scatter_add(1, index[:, 5:6], z); weight[index[:, 6]]; 7 // (index[:, 7] - 4)
    """)
    module = Evaluates(uses)
    inputs = {"z": torch.ones(2, 4), "index": torch.zeros(2, len(uses), dtype=torch.int64)}
    graph = compiled(module, inputs)
    for column, use in enumerate(uses):
        for bad in (4, -1) if column < 6 else (4,):
            wrong = inputs | {"index": inputs["index"].clone()}
            wrong["index"][1, column] = bad
            with pytest.raises((IndexError, RuntimeError)):
                Evaluates([use])(wrong)
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                graph(wrong)
