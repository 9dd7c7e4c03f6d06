"""The keys of a step, and what each one means. No other module defines rules about them.

A step has three parts:

- the *observation*, which the agent saw: `frame`, `reward`, `episode_start`, `last_action`, and
  the entries of the info dict that `info_keys` asks for;
- the agent's *outputs*, among them `action`;
- what the step *produced*, under keys that start with "_": the next observation (`_frame`,
  `_reward`, ...) and the outcome (`_terminated`, `_episode_return`, ...).

The parts of a `Dict` or `Tuple` space share a *family* name: `frame/goal`, `frame/image`.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array

OBSERVED = ("frame", "reward", "episode_start", "last_action")
OUTCOME = ("terminated", "truncated", "episode_return", "episode_length")
RESERVED = frozenset({*OBSERVED, *OUTCOME, "done"})  # with or without a leading underscore


def family(key: str) -> str:
    """The part of `key` before any slash: `frame` for both `frame/goal` and `frame`."""
    return key.partition("/")[0]


def is_action(key: str) -> bool:
    """Whether the agent's output `key` is sent to the environment."""
    return family(key) == "action"


def is_produced(key: str) -> bool:
    """Whether `key` is known only after the environment has taken the step."""
    return key.startswith("_")


def is_reserved(name: str) -> bool:
    """Whether an output or info key called `name` could clash with a built-in key of a batch."""
    return not name or family(name) in RESERVED or is_produced(name)


def info_names(info_keys: Iterable[str]) -> tuple[str, ...]:
    """The names to look up in the info dict. In `info_keys`, "name?" marks "name" as optional."""
    return tuple(dict.fromkeys(key.removesuffix("?") for key in info_keys))


def info_columns(info_keys: Sequence[str]) -> tuple[str, ...]:
    """The observation keys for `info_keys`: each name, and a presence flag for each "name?"."""
    return (*info_names(info_keys), *(key for key in info_keys if key.endswith("?")))


def received(action_key: str) -> str:
    """The observation key for the action as the environment received it, after clipping."""
    return f"last_{action_key}"


def is_observed(key: str, batch: Container[str]) -> bool:
    """Whether `key` is part of the observation. An info entry is, if `batch` also has `_key`."""
    # "action_mask" counts even if "_action_mask" was dropped: an agent that did not get its mask
    # would silently give wrong results.
    return family(key) in OBSERVED or key == "action_mask" or f"_{key}" in batch


def successor(key: str, batch: Container[str]) -> str:
    """The key of `batch` that holds the value of the observation `key` after the step."""
    if family(key) == "last_action" and f"_{key}" not in batch:
        return key.removeprefix("last_")  # only a Box action can differ from what was received
    return f"_{key}"


Column = tuple[str, str, tuple[int, ...]]  # a key, with the dtype and shape of one step's value
Columns = tuple[Column, ...]


def columns_of(arrays: Mapping[str, Array]) -> Columns:
    """The columns that would hold these arrays `[n, ...]`."""
    return tuple((key, array.dtype.str, array.shape[1:]) for key, array in arrays.items())


class Schema(NamedTuple):
    """The columns of one worker's steps."""

    observed: Columns
    outputs: Columns  # empty until the agent has taken a step
    clipped: tuple[str, ...]  # the `last_action` keys of Box spaces, whose actions are clipped


@functools.lru_cache(maxsize=64)
def step_dtype(schema: Schema) -> np.dtype[Any]:
    """The structured dtype of one step, so that whole steps can be copied as plain bytes."""
    observation = np.dtype(list(schema.observed), align=True)
    parts = [
        ("observation", observation),
        ("next_observation", observation),
        ("output", np.dtype(list(schema.outputs), align=True)),
        ("episode_return", np.float64),  # float32 would lose rewards in a long episode
        ("episode_length", np.int64),
        ("row", np.int32),  # which row of its request the step belongs to
        ("terminated", bool),
        ("truncated", bool),
    ]
    return np.dtype(parts, align=True)


@functools.lru_cache(maxsize=64)
def batch_dtype(schema: Schema) -> np.dtype[Any]:
    """The layout of `step_dtype`, with a batch's keys as names. Other fields are left unnamed."""
    step: Any = step_dtype(schema)
    fields = {}

    def name(key: str, part: str, inner: str) -> None:
        dtype, offset = step[part].fields[inner]
        fields[key] = dtype, step.fields[part][1] + offset

    for key, _, _ in schema.observed:
        name(key, "observation", key)
    for key, _, _ in schema.outputs:
        name(key, "output", key)
    for key, _, _ in schema.observed:
        if key != "episode_start" and (family(key) != "last_action" or key in schema.clipped):
            name(f"_{key}", "next_observation", key)
    fields |= {f"_{key}": step.fields[key] for key in OUTCOME}
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": step.itemsize}
    )


def checksums(observations: Array) -> Array:
    """A uint32 checksum `[n]` of the frames and reward of each of the structured `observations`.

    The frames and the reward are the first columns, so their offsets never change. A batcher's
    saved state holds these checksums.
    """
    words, weights = _checksum_layout(observations.dtype)
    return np.einsum("ij,j->i", observations.view(words)["words"], weights)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _checksum_layout(observation: Any) -> tuple[np.dtype[Any], Array]:
    """A dtype that views the frames and the reward as 32-bit words, and an odd weight per word."""
    n_words = observation.fields["reward"][1] // 4 + 1
    weights = np.arange(1, n_words + 1, dtype=np.uint32)
    for _ in range(3):
        weights = (weights ^ (weights >> np.uint32(15))) * np.uint32(0x9E3779B1)
    layout = {
        "names": ["words"],
        "formats": [("<u4", (n_words,))],
        "itemsize": observation.itemsize,
    }
    return np.dtype(layout), weights | np.uint32(1)  # type: ignore[call-overload]


def copy_steps(source: Array, target: Array) -> None:
    """Copy steps `[n]` into an array whose schema has more columns, or wider dtypes."""
    if source.dtype.names is None:
        target[...] = source
        return
    for name in source.dtype.names:
        copy_steps(source[name], target[name])
