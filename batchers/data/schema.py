"""The keys of a step, and what each one means. No other file makes rules about them.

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
    """`frame` for `frame/goal`, and for `frame`."""
    return key.partition("/")[0]


def is_action(key: str) -> bool:
    """Whether the output `key` goes to the environment."""
    return family(key) == "action"


def is_produced(key: str) -> bool:
    """Whether `key` is known only after its step."""
    return key.startswith("_")


def is_reserved(name: str) -> bool:
    """Whether an output or an info key of this name could clash with a key of every batch."""
    return not name or family(name) in RESERVED or is_produced(name)


def info_names(info_keys: Iterable[str]) -> tuple[str, ...]:
    """The names in the info dict that `info_keys` stand for: "name?" is an optional "name"."""
    return tuple(dict.fromkeys(key.removesuffix("?") for key in info_keys))


def info_columns(info_keys: Sequence[str]) -> tuple[str, ...]:
    """The observation keys for `info_keys`: each name, and "name?", true where that one came."""
    return (*info_names(info_keys), *(key for key in info_keys if key.endswith("?")))


def received(action_key: str) -> str:
    """The observation key for the action as the environment received it, within its bounds."""
    return f"last_{action_key}"


def is_observed(key: str, batch: Container[str]) -> bool:
    """Whether the agent saw `key`. An entry of the info dict is known by its twin, `_key`."""
    # A mask counts even if its twin was dropped: without it, the agent would go on, and be wrong.
    return family(key) in OBSERVED or key == "action_mask" or f"_{key}" in batch


def successor(key: str, batch: Container[str]) -> str:
    """The key of `batch` that holds what the observed `key` became after the step."""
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
    """One step as a NumPy structure, so that whole steps are copied as plain bytes."""
    observation = np.dtype(list(schema.observed), align=True)
    parts = [
        ("observation", observation),
        ("next_observation", observation),
        ("output", np.dtype(list(schema.outputs), align=True)),
        ("episode_return", np.float64),  # a float32 would stop growing in a long episode
        ("episode_length", np.int64),
        ("row", np.int32),  # which row of its request the step belongs to
        ("terminated", bool),
        ("truncated", bool),
    ]
    return np.dtype(parts, align=True)


@functools.lru_cache(maxsize=64)
def batch_dtype(schema: Schema) -> np.dtype[Any]:
    """The same bytes under the keys of a batch. What a batch leaves out has no name here."""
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
    """A uint32 `[n]` of the frames and the reward of each of `observations`, structures `[n]`.

    Those are the first columns, whose places never change. Saved batchers hold these numbers.
    """
    words, weights = _checksum_layout(observations.dtype)
    return np.einsum("ij,j->i", observations.view(words)["words"], weights)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _checksum_layout(observation: Any) -> tuple[np.dtype[Any], Array]:
    """A dtype that shows the frames and the reward as 32-bit words, and an odd weight for each."""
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
    """Copy steps `[n]` into steps whose schema has more columns, or wider ones."""
    if source.dtype.names is None:
        target[...] = source
        return
    for name in source.dtype.names:
        copy_steps(source[name], target[name])
