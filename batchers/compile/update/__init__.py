"""`compile_update`: a function with losses, backward passes and optimizer steps, as ONNX graphs.

A small network's update is hundreds of tiny operations, and torch spends more time on dispatching
them than on computing them. So the function is run once, as a rehearsal that is then undone, and
its operations are recorded (`recorder.py`). The recording is translated to ONNX (`staging.py`), and
bound to the function's own tensors (`plan.py`). `compiled.py` decides which plan fits each call,
and now and then compares it with the eager function (`checking.py`).

Optimizers are not translated. Each `optimizer.step()` ends a *stage* of the graph, and the real
optimizer runs between two stages. Its learning rate and its state therefore need no special care.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compile_update(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make an update of small networks several times faster, by running it in ONNX Runtime.

    After each call, the weights, gradients and optimizers hold what `function` would have left, up
    to rounding. The results have no gradient. Changes between calls are followed, such as a new
    learning rate or a loaded checkpoint. Each new shape of the arguments needs another graph, up to
    eight, and takes seconds to compile unless it is in the cache on disk.

    Args:
        function: ordinary PyTorch code on the CPU, which may call `backward`, clip gradients and
            step optimizers. It takes tensors, numbers, `DictTensor`s or `TemporalDictTensor`s, and
            finds its modules and optimizers as any closure or method does.

    Returns:
        A function to call in its place. If a graph cannot follow `function`, the call raises a
            `ValueError` with the line at fault, and changes nothing.
    """
    from .compiled import CompiledUpdate  # which installs hooks that other programs do not need

    if not callable(function):
        raise TypeError(
            f"compile_update got a {type(function).__name__}. Give it the function itself, without "
            "calling it: learn = compile_update(learn)."
        )
    return CompiledUpdate(function)
