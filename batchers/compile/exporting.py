"""`to_onnx`, which imports the exporter only when it is called."""

from collections.abc import Mapping

from torch import Tensor

from ..core.agent import Agent


def to_onnx(agent: Agent, observation: Mapping[str, Tensor]) -> bytes:
    """One step of a deterministic agent as an ONNX model, for any number of rows.

    The model's inputs are the keys of `observation` that the agent reads, and `state/*`, which
    starts as zeros. Its outputs are the agent's, and `next_state/*`. A part of the state on which
    no output depends is left out. `agent_info` is empty.

    Whatever `compile=True` refuses is refused here too, and so is a random result. The model is
    compared with the agent on the rows of `observation`, and a difference raises an error.

    Args:
        agent: is copied.
        observation: an example of all that the agent gets, `[n, ...]` per key. Give many real ones.
    """
    from .standalone import standalone

    return standalone(agent, observation)
