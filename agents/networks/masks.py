"""Reads action masks from observations, and checks that an action space is discrete."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

_IN_FRAME = "frame/action_mask"


def mask_of(observation: Mapping[str, Tensor], n_choices: int, encoder: nn.Module) -> Tensor | None:
    """The `action_mask` `[n, n_choices]` from the info dict or the frame, or `None`.

    If an action consists of several choices, their masks are concatenated. The agent's `encoder`
    can declare that a mask in the frame is an ordinary input, which masks nothing.
    """
    if "action_mask" in observation:
        parts = [observation["action_mask"]]
    elif not getattr(encoder, "honours_frame_mask", True):
        return None
    else:
        parts = [v for k, v in observation.items() if f"{k}/".startswith(f"{_IN_FRAME}/")]
    if not parts or not n_choices:
        return None
    rows = [part if part.ndim == 2 else part.reshape(part.shape[0], -1) for part in parts]
    mask = torch.cat([row.bool() for row in rows], 1) if len(rows) > 1 else rows[0]
    if mask.shape[1] != n_choices:
        raise ValueError(
            f'"action_mask" has shape {list(parts[0].shape[1:])}, not [{n_choices}]. The '
            "environment must give one entry for each value of each choice, at reset and at every "
            "step. Otherwise turn action masking off."
        )
    return mask


def require_discrete(action_space: Space[Any]) -> tuple[int, int]:
    """The first action and the number of actions of a space that DQN can act in."""
    if not isinstance(action_space, spaces.Discrete):
        bounded = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        others = "ddpg or ppo" if bounded and "float" in str(action_space.dtype) else "ppo"
        raise ValueError(
            f"dqn cannot act in {action_space}: it needs a Discrete space, to compute a Q-value "
            f"for each action. Use {others} for this environment."
        )
    return int(action_space.start), int(action_space.n)
