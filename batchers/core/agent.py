"""The module that a batcher runs: it maps a state and an observation to outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..data.dict_tensor import DictTensor


class Agent(nn.Module):
    """Subclass this and implement `forward`. A recurrent agent also implements `initial_state`.

    An agent takes one step in n environments at once, and n may change from call to call. It needs
    no reset code: the batcher and `replay` reset a row's state when its episode begins.
    """

    def initial_state(self, agent_info: DictTensor, n: int) -> Mapping[str, Tensor]:
        """The hidden state at the start of an episode, `[n, ...]` per key. Empty by default.

        A batch stores only the state that each row started from. So if this method uses random
        numbers, `replay` raises for rows in which a second episode starts.
        """
        return {}

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        """Take one step. Every tensor, in and out, is `[n, ...]`.

        Args:
            state: what the previous step returned, or `initial_state`.
            observation: `frame`, `reward`, `last_action`, `episode_start`, and any `info_keys`.
            agent_info: what was given to `execute`, such as an epsilon or a goal.

        Returns:
            The outputs, which include `action` and are all stored, and the next state.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no forward. Define forward(self, state, observation, "
            'agent_info), and return {"action": ...}, state.'
        )

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> Mapping[str, Tensor]:
        """Optional, for a recurrent agent: compute L steps at once, which makes `replay` faster.

        Each row lies within one episode, and is padded on the right, so `nn.GRU`, `nn.LSTM` or
        causal attention all work. The result must equal that of L calls of `forward`.

        Args:
            state: `[n, ...]`, before each row's first step.
            observation: `[n, L, ...]`. The padding holds valid observations.
            agent_info: `[n, ...]`.

        Returns:
            The outputs, `[n, L, ...]`. `action` may be left out.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward_sequence.")


def reset_rows(
    state: Mapping[str, Tensor], initial: Mapping[str, Tensor], starts: Tensor
) -> dict[str, Tensor]:
    """Return `state`, with the rows where `starts` (bool `[n]`) is true taken from `initial`."""
    return {
        key: torch.where(starts.view(-1, *[1] * (tensor.ndim - 1)), initial[key], tensor)
        for key, tensor in state.items()
    }
