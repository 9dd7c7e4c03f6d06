"""Whole episodes to and from Minari's data sets. It needs `pip install "minari[hdf5]"`."""

import contextlib
import dataclasses
import itertools
import json
import math
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ._utils.validation import whole_number
from .data import schema
from .data.arrays import Array, Arrays
from .data.dict_tensor import DictTensor
from .data.temporal import TemporalDictTensor
from .environments.making import EnvSource, Spaces, env_spaces
from .environments.spaces import Leaf, leaves, nest

__all__ = ["from_minari", "to_minari"]

# What Minari has no place for goes under this name: the agent's outputs among an episode's infos,
# and the row's `info` among its metadata.
_OURS = "batchers"
# An entry of the metadata is an HDF5 attribute, which holds 64 KB. A larger array is split, and
# goes under this name as its "shape" and its parts "0", "1", ...
_SPLIT, _ATTRIBUTE_BYTES = "batchers_split", 60_000


def to_minari(
    batches: TemporalDictTensor | Iterable[TemporalDictTensor],
    dataset_id: str,
    env: EnvSource,
    **metadata: Any,
) -> Any:
    """Write a new data set to Minari's local folder, and return it. Images are stored as they are.

    The data set appears only once it is whole: a call that fails or is killed can be repeated.

    Args:
        batches: of an `EpisodeBatcher`: one, or many that are written one at a time.
        dataset_id: such as `"cartpole/expert-v0"`. One that exists is refused.
        env: what the batcher was given. It tells the spaces, and an id is recorded too.
        metadata: for `minari.create_dataset_from_buffers`, such as `author` or `description`.
    """
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise ValueError(
            f'dataset_id is {dataset_id!r}. Give a name with a version, such as "cartpole/mine-v0".'
        ) from None
    if not (folder := minari.storage.get_dataset_path(dataset_id)).is_absolute():
        raise ValueError(
            "MINARI_DATASETS_PATH is a relative path, under which Minari fails halfway through "
            "writing. Give it as an absolute one."
        )
    if folder.exists():
        raise FileExistsError(
            f'The data set "{dataset_id}" exists, and is never overwritten. Raise its version.'
        )
    if metadata.get("data_format") not in (None, "hdf5"):
        raise ValueError(
            f"data_format is {metadata['data_format']!r}, in which Minari cannot read back the "
            'agent\'s outputs and the infos. Leave it out, to write "hdf5".'
        )
    both = env_spaces(env)
    parts = (
        [_episode(minari, row, both) for row in _rows(batch)]
        for batch in ([batches] if isinstance(batches, TemporalDictTensor) else batches)
        if batch.n_elems()
    )
    first = next(parts, [])  # before anything is made, since it may be refused
    if not first:
        raise ValueError("batches holds no episode. Give what an EpisodeBatcher returned.")
    with _staged(minari, dataset_id, env, both, metadata) as storage:
        for part in itertools.chain([first], parts):
            numbers = range(storage.total_episodes, storage.total_episodes + len(part))
            storage.update_episodes([episode for episode, _ in part])
            storage.update_episode_metadata([own for _, own in part], numbers)
    return minari.load_dataset(dataset_id)


def from_minari(
    dataset: Any, n_episodes: int = 32, *, info_keys: Iterable[str] | None = None
) -> Iterator[TemporalDictTensor]:
    """The episodes of a local data set, in order, as batches like an `EpisodeBatcher`'s.

    Text, in observations and in reset options, is left out. The other options are the `env_info`.

    Args:
        dataset: its id, or a `MinariDataset`, such as one that you have filtered.
        n_episodes: the rows of a batch, at most: a batch also ends before an episode whose options
            have other names or shapes. Only so many episodes are in memory at a time.
        info_keys: entries of the stored infos to keep. By default, those that `to_minari` wrote.
    """
    n_episodes = whole_number("n_episodes", n_episodes, 1)
    data = _minari().load_dataset(dataset) if isinstance(dataset, str) else dataset
    parts = _parts(data.observation_space, "frame"), _parts(data.action_space, "action")
    keys = (
        None if info_keys is None else [*([info_keys] if isinstance(info_keys, str) else info_keys)]
    )

    def batches() -> Iterator[TemporalDictTensor]:
        for start in range(0, len(data), n_episodes):
            numbers = list(data.episode_indices[start : start + n_episodes])
            pairs = zip(
                data.iterate_episodes(numbers),
                data.storage.get_episode_metadata(numbers),
                strict=True,
            )
            rows = [
                _row(episode, own, *parts, keys) for episode, own in pairs if len(episode.rewards)
            ]
            for _, group in itertools.groupby(rows, _layout):
                alike = list(group)
                if not all("seed" in row.info for row in alike):
                    for row in alike:
                        row.info = row.info.select(key for key in row.info if key != "seed")
                yield TemporalDictTensor.cat(alike)

    return batches()


@contextlib.contextmanager
def _staged(
    minari: Any, dataset_id: str, env: EnvSource, both: Spaces, metadata: dict[str, Any]
) -> Iterator[Any]:
    """The storage of an empty data set in a hidden folder, which gets its name after the block."""
    folder = minari.storage.get_dataset_path(dataset_id)
    parent = next(parent for parent in folder.parents if parent.is_dir())
    prefix, token = f".{dataset_id.replace('/', '.')}.unfinished-", uuid.uuid4().hex
    hidden, temporary_id = parent / f"{prefix}{token}", f"unfinished-{token}-v0"
    try:
        # Minari makes a data set only at the place of its id, and has no way to rename one.
        made = _create(minari, temporary_id, env, both, metadata)
        shutil.move(Path(made.storage.data_path).parent, hidden)
        file = hidden / "data" / "metadata.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dataset_id": dataset_id}))
        yield minari.MinariDataset(hidden / "data").storage
        namespace = dataset_id.rpartition("/")[0]
        if namespace and str(Path(namespace)) not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        hidden.rename(folder)
    finally:
        for leftover in (hidden, minari.storage.get_dataset_path(temporary_id)):
            shutil.rmtree(leftover, ignore_errors=True)
    for leftover in parent.glob(f"{prefix}*"):  # of earlier calls that were killed
        shutil.rmtree(leftover, ignore_errors=True)


def _create(
    minari: Any, dataset_id: str, env: EnvSource, both: Spaces, metadata: dict[str, Any]
) -> Any:
    """A data set without episodes."""
    spec = _recordable(env) if isinstance(env, str) else None
    can_make = spec is not None and spec.entry_point is not None
    if isinstance(metadata.get("eval_env"), str):
        metadata = metadata | {"eval_env": _recordable(metadata["eval_env"])}
    if metadata.get("expert_policy") and not (can_make or metadata.get("eval_env")):
        raise ValueError(
            "Minari plays expert_policy in an environment that it makes from an id, and cannot "
            "make this one. Give eval_env, or give ref_min_score and ref_max_score instead."
        )
    with warnings.catch_warnings():  # Minari warns of each piece of metadata that is left out
        warnings.filterwarnings("ignore", "(?s).* is (set to )?None")
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], spec if can_make else None,
            observation_space=both[0], action_space=both[1], jpeg_encoding=False, **metadata,
        )  # fmt: skip
    # Minari drops these unless it can make the environment.
    given = {key: metadata.get(key) for key in ("ref_min_score", "ref_max_score")}
    given["env_spec"] = spec.to_json() if spec and not can_make else None
    dataset.storage.update_metadata({key: v for key, v in given.items() if v is not None})
    return dataset


def _recordable(env_id: str) -> EnvSpec:
    """The id's spec as JSON can hold it: with its class by name, or else with no entry point."""
    spec = dataclasses.replace(gym.spec(env_id.rpartition(":")[2]))
    if callable(spec.vector_entry_point):
        spec.vector_entry_point = None
    with contextlib.suppress(AttributeError, ImportError, TypeError, ValueError):
        if callable(creator := spec.entry_point):
            name = f"{creator.__module__}:{creator.__qualname__}"  # type: ignore[attr-defined]
            spec.entry_point = name if load_env_creator(name) is creator else None
        spec.to_json()
        return spec
    return EnvSpec(spec.id, max_episode_steps=spec.max_episode_steps)


def _rows(batch: TemporalDictTensor) -> Iterator[tuple[Arrays, Arrays]]:
    """The steps `[T, ...]` and the `info` of each row, which must be one whole episode."""
    for i in range(batch.n_elems()):
        steps = {key: v.numpy(force=True) for key, v in batch[i].valid_steps().items()}
        ends = (steps["_terminated"] | steps["_truncated"]).tolist()
        starts = steps["episode_start"].tolist()
        if starts != ends[::-1] or starts[:1] != [True] or sum(starts) != 1:
            raise ValueError(
                f"Row {i} is not one whole episode, which is what Minari stores. Collect with an "
                "EpisodeBatcher."
            )
        yield steps, {key: value[i].numpy(force=True) for key, value in batch.info.items()}


def _episode(minari: Any, row: tuple[Arrays, Arrays], both: Spaces) -> tuple[Any, Arrays]:
    """A row as Minari's `EpisodeBuffer`, and its further metadata."""
    steps, info = row

    def with_last(key: str) -> Array:
        return np.concatenate([steps[key], steps[f"_{key}"][-1:]])

    frames, actions = leaves(both[0], "frame"), leaves(both[1], "action")
    for leaf in frames + actions:
        if leaf.key not in steps or steps[leaf.key].shape[1:] != leaf.shape:
            raise ValueError(
                f'env has "{leaf.key}" of shape {list(leaf.shape)}, and the batch has not. Give '
                "the env that the batcher was given, with its wrappers."
            )
    taken = (
        steps[schema.successor(schema.received(a.key), steps)].astype(a.dtype) for a in actions
    )
    infos, outputs = {}, {}
    for key, values in steps.items():
        if not schema.is_reserved(key) and f"_{key}" in steps:
            infos[key] = with_last(key)
        elif not schema.is_reserved(key):  # an info has one entry more than there are steps
            outputs[key] = np.concatenate([values, np.zeros_like(values[:1])])
    options = {k.removeprefix("env_info/"): v for k, v in info.items() if k.startswith("env_info/")}
    fits = all(value.nbytes <= _ATTRIBUTE_BYTES for value in options.values())
    episode = minari.data_collector.EpisodeBuffer(
        seed=int(info.pop("seed")) % 2**64 if "seed" in info else None,
        options=options if options and fits else None,
        observations=nest(both[0], (with_last(leaf.key) for leaf in frames)),
        actions=nest(both[1], taken),
        rewards=steps["_reward"],
        terminations=steps["_terminated"],
        truncations=steps["_truncated"],
        infos=infos | {_OURS: outputs},
    )
    return episode, dict(_to_attributes(info))


def _to_attributes(info: Arrays) -> Iterator[tuple[str, Array]]:
    """A row's `info` as entries of an episode's metadata."""
    for key, value in info.items():
        if value.nbytes <= _ATTRIBUTE_BYTES:
            yield f"{_OURS}/{key}", value
            continue
        yield f"{_SPLIT}/{key}/shape", np.array(value.shape)
        parts = np.array_split(value.ravel(), math.ceil(value.nbytes / _ATTRIBUTE_BYTES))
        yield from ((f"{_SPLIT}/{key}/{i}", part) for i, part in enumerate(parts))


def _from_attributes(metadata: Mapping[str, Any]) -> Arrays:
    """A row's `info`: what `_to_attributes` stored, and Minari's own seed and reset options."""
    options = {k: v for k, v in (metadata.get("options") or {}).items() if k != "minari_autoseed"}
    info = {key: v for key, v in _flat(options, "env_info/") if _is_numeric(v)}
    info |= _flat(metadata.get(_OURS, {}))
    split = dict(_flat(metadata.get(_SPLIT, {})))
    for key in [key.removesuffix("/shape") for key in split if key.endswith("/shape")]:
        names = itertools.takewhile(split.__contains__, (f"{key}/{i}" for i in itertools.count()))
        info[key] = np.concatenate([split[name] for name in names]).reshape(split[f"{key}/shape"])
    if metadata.get("seed") is not None:  # Minari's own seeds take all 64 bits
        info["seed"] = np.array(metadata["seed"], np.uint64).view(np.int64)
    return info


def _row(
    episode: Any, metadata: Any, frames: list[Leaf], actions: list[Leaf], keys: list[str] | None
) -> TemporalDictTensor:
    """One of Minari's episodes as a batch of one row."""
    n, reward = len(episode.rewards), np.asarray(episode.rewards, np.float32).ravel()
    stored = dict(_flat(episode.infos or {}))
    outputs = {
        k.removeprefix(f"{_OURS}/"): v for k, v in stored.items() if schema.family(k) == _OURS
    }
    if keys is None:
        keys = [key for key in stored if outputs and schema.family(key) != _OURS]
    seen = {leaf.key: _part(episode, "observations", leaf, n + 1) for leaf in frames}
    seen["reward"] = np.append(np.float32(0), reward)
    for key in keys:
        if key not in stored or stored[key].shape[:1] != (n + 1,):
            raise ValueError(
                f'info_keys asks for "{key}", which episode {episode.id} does not have at its '
                f"reset and at every step. It has {sorted(stored)}."
            )
        if not _is_numeric(stored[key]):
            raise ValueError(f'info_keys asks for "{key}", which holds no numbers. Leave it out.')
        seen[key] = stored[key]
    steps = {key: values[:-1] for key, values in seen.items()}
    steps |= {f"_{key}": values[1:] for key, values in seen.items()}
    for leaf in actions:
        taken = steps[leaf.key] = _part(episode, "actions", leaf, n)
        steps[schema.received(leaf.key)] = np.concatenate([np.zeros_like(taken[:1]), taken[:-1]])
        if isinstance(leaf.space, spaces.Box):
            steps[f"_{schema.received(leaf.key)}"] = taken
    steps |= {key: values[:-1] for key, values in outputs.items()}

    terminated, truncated = (
        np.array(x, bool).ravel() for x in (episode.terminations, episode.truncations)
    )
    if not len(reward) == terminated.size == truncated.size == n:
        raise ValueError(
            f"Episode {episode.id} has {len(reward)} rewards, {terminated.size} terminations and "
            f"{truncated.size} truncations, for {n} steps. {_leave_out(episode)}"
        )
    truncated[-1] |= not terminated[-1]  # the recording stopped, but the task had not ended
    steps |= {"_terminated": terminated, "_truncated": truncated, "_done": terminated | truncated}
    steps |= {"episode_start": np.arange(n) == 0, "_episode_length": np.arange(1, n + 1)}
    steps["_episode_return"] = np.cumsum(reward, dtype=np.float64).astype(np.float32)
    info = _from_attributes(metadata)
    tensors, own = (
        DictTensor({k: torch.tensor(v)[None] for k, v in p.items()}) for p in (steps, info)
    )
    return TemporalDictTensor(tensors, info=own)


def _layout(row: TemporalDictTensor) -> tuple[dict[str, torch.Size], ...]:
    """What the rows of one batch must share."""
    info = {key: value.shape for key, value in row.info.items() if key != "seed"}
    return info, {key: value.shape[2:] for key, value in row.items()}


def _parts(space: spaces.Space[Any], name: str) -> list[Leaf]:
    """The arrays in a data set's space. An observation may also have text, which is left out."""

    def without_text(part: spaces.Space[Any]) -> spaces.Space[Any]:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, without_text(inner)) for key, inner in part.spaces.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(without_text, part.spaces))
        return spaces.Dict() if isinstance(part, spaces.Text) else part  # which has no parts

    try:
        return leaves(without_text(space) if name == "frame" else space, name)
    except ValueError:
        raise ValueError(
            f'The data set\'s space for "{name}" is {space}, which cannot be tensors. Read it with '
            "Minari's own iterate_episodes."
        ) from None


def _part(episode: Any, field: str, leaf: Leaf, n: int) -> Array:
    """The values `[n, ...]` of `leaf` among the episode's observations or actions."""
    value = getattr(episode, field)
    for index in leaf.path:
        value = value[index]
    array = np.asarray(value, leaf.dtype)
    if array.shape[:1] == (n - 1,) and field == "observations":
        raise ValueError(
            f'Episode {episode.id} has {n - 1} steps and only {n - 1} values of "{leaf.key}": its '
            f"last observation is missing. {_leave_out(episode)}"
        )
    if array.squeeze().shape != tuple(size for size in (n, *leaf.shape) if size != 1):
        raise ValueError(
            f'Episode {episode.id} has "{leaf.key}" of shape {list(array.shape)}, where its length '
            f"and the data set's space need {[n, *leaf.shape]}. {_leave_out(episode)}"
        )
    return array.reshape(n, *leaf.shape)


def _leave_out(episode: Any) -> str:
    return (
        "Record it again, or leave it out: give from_minari "
        f"minari.load_dataset(...).filter_episodes(lambda episode: episode.id != {episode.id})."
    )


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def _flat(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, np.asarray(value)


def _minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'Data sets need Minari ({error}): pip install "minari[hdf5]"', name=error.name
        ) from None
    return minari
