"""Translates the checkpoints of earlier releases, as they are loaded, into today's terms.

A run keeps the reading of its settings that it was trained with, also once it has been resumed.
The checkpoint's `first_format` is the format in which the run began, and decides that reading.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..networks.images import Axes, Layout, image_axes

CHECKPOINT_VERSION = 4


class Conventions(NamedTuple):
    """How a run's settings are read. The defaults are those of a new run."""

    encoder_options: Mapping[str, Any] = {}
    """Keyword arguments of the ready-made `Encoders`."""
    wrappers_see_time_limit: bool = True
    atari_vector_presses_fire: bool = False
    info_keys_are_optional: bool = False
    refuses_misleading_parts: bool = True
    """Whether wrappers, networks and learners that would give a wrong result are refused."""


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a checkpoint of any format, with the keys of the newest."""
    version = saved["format_version"]
    saved = {"agent_class": "ActorCritic", "n_new": 0, "other_ranks": [], **saved}
    if version < 3 and "learner" in saved:
        saved["networks"] = saved.pop("learner")  # those of dpo
    if version < 4:
        saved["first_format"] = 2 if saved.pop("first_encoders", True) else 3
        # Any algorithm's name may have stood for an edited copy of it.
        saved.get("settings", {}).pop("algorithm", None)
        for rank in (saved, *saved["other_ranks"]):
            rank["random"] = {"torch": rank["random"]} if "random" in rank else {}
    return saved


def conventions_of(saved: Mapping[str, Any], layout: Layout) -> Conventions:
    """Those of the run that wrote the checkpoint `saved`, or of a new run if that is empty."""
    first_format = saved.get("first_format", CHECKPOINT_VERSION)
    if first_format >= 4:
        return Conventions({"find_axes": functools.partial(image_axes, layout=layout)})
    find_axes = _axes_of_format_3 if first_format == 3 else _axes_of_format_2
    options = {"find_axes": functools.partial(find_axes, layout=layout), "pad_images": False}
    if first_format < 3:
        options |= {"honours_frame_mask": False, "action_limit": math.inf}
        options["fixed_scale"] = _WithoutStatistics(saved["agent"])
    return Conventions(
        options,
        wrappers_see_time_limit=False,
        atari_vector_presses_fire=True,
        info_keys_are_optional=True,
        refuses_misleading_parts=False,
    )


class _WithoutStatistics:
    """Contains the position of each part of the frame whose encoder saved no statistics."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        found = (re.search(r"encoders\.(\d+)\.(numbers\.)?(mean|low)$", key) for key in weights)
        self._with_statistics = {int(match[1]) for match in found if match}

    def __contains__(self, position: object) -> bool:
        return position not in self._with_statistics


def _axes_of_format_3(space: Any, key: str, layout: Layout) -> Axes | None:
    """Where the shape left it open, the shorter end was taken for the channels."""
    if layout == "auto" and len(space.shape) >= 3:
        *_, a, b, c = space.shape
        is_square = min(a, c) >= 5 and (a == b) != (b == c)
        layout = "channels_last" if (a == b if is_square else c < a) else "channels_first"
    return image_axes(space, key, layout)


def _axes_of_format_2(space: Any, key: str, layout: Layout) -> Axes | None:
    """The shorter end was always taken for the channels, and an image had three axes at most."""
    if len(space.shape) == 3:
        layout = "channels_last" if space.shape[2] < space.shape[0] else "channels_first"
    return image_axes(space, key, layout) if len(space.shape) <= 3 else None
