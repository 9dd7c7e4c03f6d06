"""Where an observation says which actions are legal."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_IN_FRAME = "frame/action_mask"


def mask_of(observation: Mapping[str, Tensor], n_choices: int, encoder: nn.Module) -> Tensor | None:
    """`[n, n_choices]`, from the info entry or the frame's part named `action_mask`, or `None`.

    An action of several choices has their masks one after another. The agent's `encoder` may say
    that the frame's mask is only an input.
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
            f'"action_mask" has shape {list(parts[0].shape[1:])}, not [{n_choices}]. Have the '
            "environment give one entry for each value of each choice, from reset on, or do not "
            "ask for it."
        )
    return mask
