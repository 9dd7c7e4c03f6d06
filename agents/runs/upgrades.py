"""Converts checkpoints of earlier releases to the current format when they are loaded.

Some settings are interpreted differently in different releases. A run keeps the interpretation that
it was trained with, even after it has been resumed. The checkpoint's `first_format` is the format
in which the run began, and selects that interpretation. Its `encoder_format` is the format of the
run that first trained the networks, and `init_from` passes it on.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..networks.images import Axes, Layout, image_axes

CHECKPOINT_VERSION = 4


class Conventions(NamedTuple):
    """How a run's settings are interpreted. The defaults are those of a new run."""

    encoder_options: Mapping[str, Any] = {}
    """Keyword arguments of the ready-made `Encoders`."""
    wrappers_see_time_limit: bool = True
    atari_vector_presses_fire: bool = False
    info_keys_are_optional: bool = False
    logs_success: bool = True
    """Whether the training batcher has the info key for a success rate."""
    refuses_misleading_parts: bool = True
    """Whether wrappers, networks and learners that would give a wrong result are rejected."""


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a checkpoint of any format, with the keys of the newest format."""
    version = saved["format_version"]
    if version < 3 and "learner" in saved:
        saved["networks"] = saved.pop("learner")  # dpo's networks
    if version < 4:
        saved = {"agent_class": "ActorCritic", "n_new": 0, "other_ranks": [], **saved}
        saved = {"n_step": {}, "running_sums": [], **saved}
        for weights in (part for part in saved.values() if isinstance(part, dict)):
            _complete_normalizers(weights)
        first_format = 2 if saved.pop("first_encoders", True) else 3
        saved |= {"first_format": first_format, "encoder_format": first_format}
        saved |= {"learner_attributes": {}, "network_attributes": {}}
        # In these formats, an edited copy of an algorithm was stored under the original's name.
        if saved.get("settings", {}).pop("algorithm", None) == "dqn":
            _add_burn_in(saved)
            saved["n_new"] = 0  # DQN used to learn from a batch at once, so no update is still due
        for rank in (saved, *saved["other_ranks"]):
            rank["random"] = {"torch": rank["random"]} if "random" in rank else {}
            rank["callbacks"] = []
        saved.get("metrics", {})["recent_successes"] = []
    if "compiled" not in saved:  # `compile` meant the agent alone, and was false by default
        eager = ["update"] if saved.get("settings", {}).get("compile") else ["agent", "update"]
        saved["compiled"] = {"why_not": dict.fromkeys(eager, "It was eager when the run began.")}
    return saved


def upgraded_settings(settings: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the run that wrote `saved`. Before format 3, `algorithm` named no module."""
    return settings | ({"algorithm": "ppo"} if saved["format_version"] < 3 else {})


def conventions_of(saved: Mapping[str, Any], layout: Layout) -> Conventions:
    """The conventions of the run that wrote the checkpoint `saved`. If it is empty, a new run's."""
    encoder_format = saved.get("encoder_format", CHECKPOINT_VERSION)
    find_axes: Any = {2: _axes_of_format_2, 3: _axes_of_format_3}.get(encoder_format, image_axes)
    options: dict[str, Any] = {"find_axes": functools.partial(find_axes, layout=layout)}
    if encoder_format < 4:
        options["pad_images"] = False
    if encoder_format < 3:
        options |= {"honours_frame_mask": False, "action_limit": math.inf}
        options["fixed_scale"] = _WithoutStatistics(saved["agent"])
    if saved.get("first_format", CHECKPOINT_VERSION) >= 4:
        return Conventions(options)
    return Conventions(
        options,
        wrappers_see_time_limit=False,
        atari_vector_presses_fire=True,
        info_keys_are_optional=True,
        logs_success=False,
        refuses_misleading_parts=False,
    )


def _complete_normalizers(weights: dict[str, Any]) -> None:
    """Add the missing buffers to older normalisers, which had only `count`, `mean` and `std`."""
    is_ours = re.compile(r"(encoders\.\d+(\.numbers)?|\bsums)\.std$").search
    for key in [key for key in weights if is_ours(str(key)) and ".module." not in key]:
        prefix, std = key.removesuffix("std"), weights[key]
        weights.setdefault(f"{prefix}epsilon", torch.full_like(std, 1e-4))
        weights.setdefault(f"{prefix}rounding", torch.zeros(2, *std.shape))


def _add_burn_in(saved: dict[str, Any]) -> None:
    """Give a burn-in of 0 to recurrent DQN's stored game sequences from before they had one."""
    items, overlap = saved.get("buffer", {}).get("items", {}), saved.get("overlap", {})
    if "info/player" in items:
        saved["buffer"]["items"] = {"info/burn_in": 0 * items["lengths"]} | items
    if "player" in overlap.get("info", {}):
        overlap["info"] = {"burn_in": 0 * overlap["lengths"]} | overlap["info"]


class _WithoutStatistics:
    """Contains the index of each part of the frame whose encoder saved no statistics."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        found = (re.search(r"encoders\.(\d+)\.(numbers\.)?(mean|low)$", key) for key in weights)
        self._with_statistics = {int(match[1]) for match in found if match}

    def __contains__(self, position: object) -> bool:
        return position not in self._with_statistics


def _axes_of_format_3(space: Any, key: str, layout: Layout) -> Axes | None:
    """Format 3 took the shorter end axis for the channels if the shape was ambiguous."""
    if layout == "auto" and len(space.shape) >= 3:
        *_, a, b, c = space.shape
        is_square = min(a, c) >= 5 and (a == b) != (b == c)
        layout = "channels_last" if (a == b if is_square else c < a) else "channels_first"
    return image_axes(space, key, layout)


def _axes_of_format_2(space: Any, key: str, layout: Layout) -> Axes | None:
    """Format 2 always took the shorter end axis for the channels, and allowed only three axes."""
    if len(space.shape) == 3:
        layout = "channels_last" if space.shape[2] < space.shape[0] else "channels_first"
    return image_axes(space, key, layout) if len(space.shape) <= 3 else None
