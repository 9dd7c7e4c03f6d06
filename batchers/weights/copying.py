"""Makes the copy of an agent that the workers act with, and explains why one cannot be made."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.agent import Agent
from .closures import rebind_functions


def copy_agent(agent: Agent) -> Agent:
    """A copy of `agent` for acting: on the CPU, in eval mode, and sharing nothing with it."""
    if not isinstance(agent, Agent):
        raise TypeError(
            f"agent is {agent!r}, which is not an instance of batchers.Agent. Subclass Agent, and "
            "pass an instance: MyAgent(), not MyAgent."
        )
    try:
        with _DetachOnDeepcopy():
            memo: dict[int, Any] = {}
            copied = copy.deepcopy(agent, memo)
            rebind_functions(memo)
    except TypeError as error:
        raise pickling_error("agent", agent, copy.deepcopy, error) from error
    copied.cpu().eval()
    return copied


def pickling_error(
    name: str, value: Any, send: Callable[[Any], Any], error: Exception
) -> TypeError:
    """The error for a `value` that `send` failed to copy. It names the innermost culprit."""

    def fails(attribute: Any) -> bool:
        try:
            send(attribute)
        except Exception as other:
            return str(other) == str(error)
        return False

    for _ in range(8):  # objects can refer to themselves
        attributes = dict(getattr(value, "__dict__", {}))
        attributes |= attributes.pop("_modules", {})
        culprit = next((key for key, attribute in attributes.items() if fails(attribute)), None)
        if culprit is None:
            break
        name, value = f"{name}.{culprit}", attributes[culprit]
    return TypeError(
        f"{name}, a {type(value).__name__}, cannot be pickled for the workers: {error}. Open "
        "files, locks and connections where they are used: inside the env function, or on the "
        "agent's first step."
    )


class _DetachOnDeepcopy(TorchFunctionMode):
    """Makes `deepcopy` detach a tensor that is not a leaf, and copy any tensor to the CPU.

    `deepcopy` normally refuses a tensor with an autograd history, such as a hidden state that is
    kept on the module.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not (args[0].is_leaf and args[0].is_cpu):
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))
