"""Splits what is observed between the policy and the critic, for an asymmetric actor-critic."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from batchers import DictTensor, flatten_space


class CriticKeys:
    """Resolves each name in the `critic_keys` setting to parts of the frame or to an info key.

    Attributes:
        frame_keys: the keys of a batch, such as `frame/velocity`, that name parts of the frame.
        info_keys: the other names, which are entries of the info dict.
        policy_space: the observation space without those parts.
    """

    def __init__(self, names: Sequence[str], observation_space: Space[Any]) -> None:
        self._parts = list(flatten_space(observation_space, "frame"))
        self.frame_keys: list[str] = []
        self.info_keys: list[str] = []
        for name in (name.removesuffix("?") for name in names):
            if name.split("/")[0] == "action_mask":
                raise ValueError("critic_keys has action_mask, which the policy needs. Remove it.")
            prefix = f"frame/{name.removeprefix('frame/')}/"
            inside = [key for key in self._parts if f"{key}/".startswith(prefix)]
            is_part = inside and isinstance(observation_space, spaces.Dict)
            self.frame_keys += inside if is_part else []
            self.info_keys += [] if is_part else [name]
        if set(self.frame_keys) == set(self._parts):
            raise ValueError(
                f"critic_keys is {list(names)}, which leaves the policy nothing to observe. Name "
                "only the parts that will be missing when the policy is used."
            )
        self.policy_space = self._without(observation_space, "frame")

    def hide(self, observation: DictTensor) -> DictTensor:
        """`observation` as the policy sees it."""
        hidden = {*self.frame_keys, *self.info_keys}
        return observation.select(k for k in observation if k.removesuffix("?") not in hidden)

    def info_spaces(self, example: DictTensor) -> dict[str, Space[Any]]:
        """A space for each of `info_keys`, with the shape that it has in the `example`."""
        return {k: spaces.Box(-np.inf, np.inf, tuple(example[k].shape[1:])) for k in self.info_keys}

    def require_present(self, first: DictTensor) -> None:
        """Raise unless the `first` observation, collected with optional `info_keys`, has each."""
        for key in (key for key in self.info_keys if not first[f"{key}?"].all()):
            parts = [part.removeprefix("frame/") for part in self._parts if part != "frame"]
            nearest = "".join(
                f' Did you mean "{n}"?' for n in difflib.get_close_matches(key, parts, 1)
            )
            raise ValueError(
                f'critic_keys has "{key}", which is neither a part of a Dict observation (here: '
                f"{parts or 'none'}) nor a number or array in the info dict of reset.{nearest} The "
                "environment must give it at reset and at every step."
            )

    def _without(self, space: Space[Any], key: str) -> Space[Any]:
        has_critic_part = any(part.startswith(f"{key}/") for part in self.frame_keys)
        if not (isinstance(space, spaces.Dict) and has_critic_part):
            return space
        kept = [
            (name, self._without(part, f"{key}/{name}"))
            for name, part in space.items()
            if flatten_space(part, f"{key}/{name}").keys() - self.frame_keys
        ]
        return spaces.Dict(kept)
