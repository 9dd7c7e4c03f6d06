"""Converts whole episodes to and from Minari datasets. Requires `pip install "minari[hdf5]"`."""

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

# Data that Minari has no field for is stored under this name: the agent's outputs in an episode's
# infos, and the row's `info` in the episode's metadata.
_EXTRAS = "batchers"
# Each metadata entry is an HDF5 attribute, which holds at most 64 KB. A larger array is split, and
# stored under this name as its "shape" and its parts "0", "1", ...
_SPLIT, _ATTRIBUTE_BYTES = "batchers_split", 60_000


def to_minari(
    batches: TemporalDictTensor | Iterable[TemporalDictTensor],
    dataset_id: str,
    env: EnvSource,
    **metadata: Any,
) -> Any:
    """Write a new dataset to Minari's local folder and return it. Images are not JPEG-encoded.

    The dataset appears only once it is complete, so a call that fails or is killed can be repeated.

    Args:
        batches: one batch from an `EpisodeBatcher`, or an iterable of them, which are written one
            at a time.
        dataset_id: such as `"cartpole/expert-v0"`. An id that already exists raises an error.
        env: the `env` that the batcher was given. It provides the spaces. If it is an environment
            id, the id is recorded too.
        metadata: passed to `minari.create_dataset_from_buffers`, such as `author` or `description`.
    """
    minari = _import_minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise ValueError(
            f'dataset_id is {dataset_id!r}. Give a name with a version, such as "cartpole/mine-v0".'
        ) from None
    if not (folder := minari.storage.get_dataset_path(dataset_id)).is_absolute():
        raise ValueError(
            "MINARI_DATASETS_PATH is a relative path, which makes Minari fail halfway through "
            "writing. Set it to an absolute path."
        )
    if folder.exists():
        raise FileExistsError(
            f'The dataset "{dataset_id}" exists, and is never overwritten. Increase its version.'
        )
    if metadata.get("data_format") not in (None, "hdf5"):
        raise ValueError(
            f"data_format is {metadata['data_format']!r}, in which Minari cannot read back the "
            'agent\'s outputs and the infos. Leave it out, to write "hdf5".'
        )
    space_pair = env_spaces(env)
    parts = (
        [_row_to_episode(minari, row, space_pair) for row in _rows(batch)]
        for batch in ([batches] if isinstance(batches, TemporalDictTensor) else batches)
        if batch.n_elems()
    )
    first = next(parts, [])  # validate the first batch before creating any file
    if not first:
        raise ValueError("batches holds no episode. Give what an EpisodeBatcher returned.")
    with _staged_storage(minari, dataset_id, env, space_pair, metadata) as storage:
        for part in itertools.chain([first], parts):
            numbers = range(storage.total_episodes, storage.total_episodes + len(part))
            storage.update_episodes([episode for episode, _ in part])
            storage.update_episode_metadata([extra for _, extra in part], numbers)
    return minari.load_dataset(dataset_id)


def from_minari(
    dataset: Any, n_episodes: int = 32, *, info_keys: Iterable[str] | None = None
) -> Iterator[TemporalDictTensor]:
    """Iterate over a local dataset's episodes, in order, in batches like an `EpisodeBatcher`'s.

    Text in observations and in reset options is left out. The other reset options become
    `env_info`.

    Args:
        dataset: a dataset id, or a `MinariDataset`, such as one that you have filtered.
        n_episodes: the maximum number of rows per batch, and of episodes in memory at a time. A
            batch also ends before an episode whose reset options have different names or shapes.
        info_keys: the entries of the stored infos to keep. The default is those that `to_minari`
            wrote.
    """
    n_episodes = whole_number("n_episodes", n_episodes, 1)
    data = _import_minari().load_dataset(dataset) if isinstance(dataset, str) else dataset
    parts = (
        _tensor_leaves(data.observation_space, "frame"),
        _tensor_leaves(data.action_space, "action"),
    )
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
                _episode_to_row(episode, metadata, *parts, keys)
                for episode, metadata in pairs
                if len(episode.rewards)
            ]
            for _, group in itertools.groupby(rows, _layout):
                same_layout = list(group)
                if not all("seed" in row.info for row in same_layout):
                    for row in same_layout:
                        row.info = row.info.select(key for key in row.info if key != "seed")
                yield TemporalDictTensor.cat(same_layout)

    return batches()


@contextlib.contextmanager
def _staged_storage(
    minari: Any, dataset_id: str, env: EnvSource, space_pair: Spaces, metadata: dict[str, Any]
) -> Iterator[Any]:
    """Yield the storage of an empty dataset in a hidden folder, and rename that on success."""
    folder = minari.storage.get_dataset_path(dataset_id)
    parent = next(parent for parent in folder.parents if parent.is_dir())
    prefix, token = f".{dataset_id.replace('/', '.')}.unfinished-", uuid.uuid4().hex
    hidden, temporary_id = parent / f"{prefix}{token}", f"unfinished-{token}-v0"
    try:
        # Minari creates a dataset only at the path of its id, and cannot rename one.
        made = _create_empty(minari, temporary_id, env, space_pair, metadata)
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
    for leftover in parent.glob(f"{prefix}*"):  # left by earlier calls that were killed
        shutil.rmtree(leftover, ignore_errors=True)


def _create_empty(
    minari: Any, dataset_id: str, env: EnvSource, space_pair: Spaces, metadata: dict[str, Any]
) -> Any:
    """Create a dataset that has no episodes yet."""
    spec = _serialisable_spec(env) if isinstance(env, str) else None
    can_make = spec is not None and spec.entry_point is not None
    if isinstance(metadata.get("eval_env"), str):
        metadata = metadata | {"eval_env": _serialisable_spec(metadata["eval_env"])}
    if metadata.get("expert_policy") and not (can_make or metadata.get("eval_env")):
        raise ValueError(
            "Minari evaluates expert_policy in an environment that it makes from an id, and cannot "
            "make this one. Give eval_env, or give ref_min_score and ref_max_score instead."
        )
    with warnings.catch_warnings():  # Minari warns about each metadata field that is missing
        warnings.filterwarnings("ignore", "(?s).* is (set to )?None")
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], spec if can_make else None, observation_space=space_pair[0],
            action_space=space_pair[1], jpeg_encoding=False, **metadata,
        )  # fmt: skip
    # Minari drops these unless it can make the environment.
    given = {key: metadata.get(key) for key in ("ref_min_score", "ref_max_score")}
    given["env_spec"] = spec.to_json() if spec and not can_make else None
    dataset.storage.update_metadata({key: v for key, v in given.items() if v is not None})
    return dataset


def _serialisable_spec(env_id: str) -> EnvSpec:
    """The id's spec in JSON-serialisable form. The entry point becomes a string, or is dropped."""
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
    """Yield the steps `[T, ...]` and the `info` of each row, which must be one whole episode."""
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


def _row_to_episode(
    minari: Any, row: tuple[Arrays, Arrays], space_pair: Spaces
) -> tuple[Any, Arrays]:
    """Convert a row to a Minari `EpisodeBuffer` and the episode's extra metadata."""
    steps, info = row

    def with_last(key: str) -> Array:
        return np.concatenate([steps[key], steps[f"_{key}"][-1:]])

    frames, actions = leaves(space_pair[0], "frame"), leaves(space_pair[1], "action")
    for leaf in frames + actions:
        if leaf.key not in steps or steps[leaf.key].shape[1:] != leaf.shape:
            raise ValueError(
                f'env has "{leaf.key}" of shape {list(leaf.shape)}, but the batch does not. Give '
                "the env that the batcher was given, with its wrappers."
            )
    taken = (
        steps[schema.successor(schema.received(a.key), steps)].astype(a.dtype) for a in actions
    )
    infos, outputs = {}, {}
    for key, values in steps.items():
        if not schema.is_reserved(key) and f"_{key}" in steps:
            infos[key] = with_last(key)
        elif not schema.is_reserved(key):  # Minari's infos have T + 1 entries for T steps
            outputs[key] = np.concatenate([values, np.zeros_like(values[:1])])
    options = {k.removeprefix("env_info/"): v for k, v in info.items() if k.startswith("env_info/")}
    fits = all(value.nbytes <= _ATTRIBUTE_BYTES for value in options.values())
    seed = info["env_seed"] if "env_seed" in info else info.pop("seed", None)  # what `reset` got
    episode = minari.data_collector.EpisodeBuffer(
        seed=None if seed is None else int(seed) % 2**64,
        options=options if options and fits else None,
        observations=nest(space_pair[0], (with_last(leaf.key) for leaf in frames)),
        actions=nest(space_pair[1], taken),
        rewards=steps["_reward"],
        terminations=steps["_terminated"],
        truncations=steps["_truncated"],
        infos=infos | {_EXTRAS: outputs},
    )
    return episode, dict(_to_attributes(info))


def _to_attributes(info: Arrays) -> Iterator[tuple[str, Array]]:
    """Convert a row's `info` to entries of an episode's metadata."""
    for key, value in info.items():
        if value.nbytes <= _ATTRIBUTE_BYTES:
            yield f"{_EXTRAS}/{key}", value
            continue
        yield f"{_SPLIT}/{key}/shape", np.array(value.shape)
        parts = np.array_split(value.ravel(), math.ceil(value.nbytes / _ATTRIBUTE_BYTES))
        yield from ((f"{_SPLIT}/{key}/{i}", part) for i, part in enumerate(parts))


def _from_attributes(metadata: Mapping[str, Any]) -> Arrays:
    """Rebuild a row's `info` from the result of `_to_attributes`, and Minari's seed and options."""
    options = {k: v for k, v in (metadata.get("options") or {}).items() if k != "minari_autoseed"}
    info = {key: v for key, v in _flatten(options, "env_info/") if _is_numeric(v)}
    info |= _flatten(metadata.get(_EXTRAS, {}))
    split = dict(_flatten(metadata.get(_SPLIT, {})))
    for key in [key.removesuffix("/shape") for key in split if key.endswith("/shape")]:
        names = itertools.takewhile(split.__contains__, (f"{key}/{i}" for i in itertools.count()))
        info[key] = np.concatenate([split[name] for name in names]).reshape(split[f"{key}/shape"])
    if metadata.get("seed") is not None:  # Minari's seeds use all 64 bits
        info.setdefault("seed", np.array(metadata["seed"], np.uint64).view(np.int64))
    return info


def _episode_to_row(
    episode: Any, metadata: Any, frames: list[Leaf], actions: list[Leaf], keys: list[str] | None
) -> TemporalDictTensor:
    """Convert a Minari episode to a batch with one row."""
    n, reward = len(episode.rewards), np.asarray(episode.rewards, np.float32).ravel()
    stored = dict(_flatten(episode.infos or {}))
    outputs = {
        k.removeprefix(f"{_EXTRAS}/"): v for k, v in stored.items() if schema.family(k) == _EXTRAS
    }
    if keys is None:
        keys = [key for key in stored if outputs and schema.family(key) != _EXTRAS]
    observed = {leaf.key: _leaf_values(episode, "observations", leaf, n + 1) for leaf in frames}
    observed["reward"] = np.append(np.float32(0), reward)
    for key in keys:
        if key not in stored or stored[key].shape[:1] != (n + 1,):
            raise ValueError(
                f'info_keys asks for "{key}", which episode {episode.id} does not have at its '
                f"reset and at every step. It has {sorted(stored)}."
            )
        if not _is_numeric(stored[key]):
            raise ValueError(f'info_keys asks for "{key}", which holds no numbers. Leave it out.')
        observed[key] = stored[key]
    steps = {key: values[:-1] for key, values in observed.items()}
    steps |= {f"_{key}": values[1:] for key, values in observed.items()}
    for leaf in actions:
        taken = steps[leaf.key] = _leaf_values(episode, "actions", leaf, n)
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
            f"{truncated.size} truncations, for {n} steps. {_how_to_skip(episode)}"
        )
    truncated[-1] |= not terminated[-1]  # the recording stopped, but the task had not ended
    steps |= {"_terminated": terminated, "_truncated": truncated, "_done": terminated | truncated}
    steps |= {"episode_start": np.arange(n) == 0, "_episode_length": np.arange(1, n + 1)}
    steps["_episode_return"] = np.cumsum(reward, dtype=np.float64).astype(np.float32)
    info = _from_attributes(metadata)
    tensors, row_info = (
        DictTensor({k: torch.tensor(v)[None] for k, v in p.items()}) for p in (steps, info)
    )
    return TemporalDictTensor(tensors, info=row_info)


def _layout(row: TemporalDictTensor) -> tuple[dict[str, torch.Size], ...]:
    """The keys and shapes, which all rows of one batch must share."""
    info = {key: value.shape for key, value in row.info.items() if key != "seed"}
    return info, {key: value.shape[2:] for key, value in row.items()}


def _tensor_leaves(space: spaces.Space[Any], name: str) -> list[Leaf]:
    """The leaves of a dataset's space. `Text` parts of an observation space are left out."""

    def without_text(part: spaces.Space[Any]) -> spaces.Space[Any]:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, without_text(inner)) for key, inner in part.spaces.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(without_text, part.spaces))
        # An empty Dict has no leaves.
        return spaces.Dict() if isinstance(part, spaces.Text) else part

    try:
        return leaves(without_text(space) if name == "frame" else space, name)
    except ValueError:
        raise ValueError(
            f'The dataset\'s space for "{name}" is {space}, which cannot be converted to tensors. '
            "Read it with Minari's own iterate_episodes."
        ) from None


def _leaf_values(episode: Any, field: str, leaf: Leaf, n: int) -> Array:
    """The values `[n, ...]` of `leaf` in the episode's observations or actions."""
    value = getattr(episode, field)
    for index in leaf.path:
        value = value[index]
    array = np.asarray(value, leaf.dtype)
    if array.shape[:1] == (n - 1,) and field == "observations":
        raise ValueError(
            f'Episode {episode.id} has {n - 1} steps and only {n - 1} values of "{leaf.key}": its '
            f"last observation is missing. {_how_to_skip(episode)}"
        )
    if array.squeeze().shape != tuple(size for size in (n, *leaf.shape) if size != 1):
        raise ValueError(
            f'Episode {episode.id} has "{leaf.key}" of shape {list(array.shape)}, where its length '
            f"and the dataset's space need {[n, *leaf.shape]}. {_how_to_skip(episode)}"
        )
    return array.reshape(n, *leaf.shape)


def _how_to_skip(episode: Any) -> str:
    return (
        "Record it again, or leave it out: give from_minari "
        f"minari.load_dataset(...).filter_episodes(lambda episode: episode.id != {episode.id})."
    )


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def _flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield prefix + key, np.asarray(value)


def _import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'Datasets need Minari ({error}): pip install "minari[hdf5]"', name=error.name
        ) from None
    return minari
