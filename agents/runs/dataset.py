"""The Minari data set of an offline run: checks it, loads it, and samples from it."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from batchers import DictTensor, ReplayBuffer, TemporalDictTensor, flatten_space
from batchers.datasets import from_minari

from ..settings.config import seed_for
from .task import Task

_VALUES_PER_BATCH = 2**22  # about how many observed values are read at a time
_MAX_EPISODES_PER_BATCH = 256


class Dataset:
    """The data set that the `dataset` setting names, in main memory.

    `train_offline` passes each of its `batches` to the learner's `store`, which calls `add`. A
    checkpoint holds only a checksum of the data, so a resumed run loads them again.

    Attributes:
        fraction_read: how much of the data set `batches` has yielded, from 0 to 1.
    """

    def __init__(self, config: Any, task: Task) -> None:
        self._config, self._task, self._id = config, task, config.dataset
        self._rng = np.random.default_rng(seed_for(config, "replay"))
        self._checksum, self.fraction_read = 0, 0.0

    def batches(self) -> Iterator[TemporalDictTensor]:
        """Yield all episodes, in batches with the keys and dtypes of the run's environment."""
        task, source = self._task, self._open()
        self._buffer = ReplayBuffer(
            source.total_steps, seed=self._rng, frame_stack=task.frame_stack
        )
        frames = flatten_space(task.spaces[0], "frame")
        per_step = sum(math.prod(part.shape or ()) for part in frames.values())
        n_rows = _VALUES_PER_BATCH * len(source) // (per_step * source.total_steps)
        n_rows = min(max(n_rows, 1), _MAX_EPISODES_PER_BATCH)
        info_keys = sorted(task.info_columns())
        dtypes = {key: values.dtype for key, values in task.example.items()}
        actions = flatten_space(task.spaces[1], "action")
        dtypes |= {key: dtypes[f"last_{key}"] for key in actions}
        n_read = 0
        for batch in from_minari(source, n_rows, info_keys=info_keys):
            like = ((key, dtypes.get(key.removeprefix("_"))) for key in batch)
            batch |= {key: batch[key].to(dtype) for key, dtype in like if dtype is not None}
            self._check_and_sum(batch, [*frames, *actions])
            n_read += int(batch.lengths.sum())
            self.fraction_read = n_read / source.total_steps
            yield batch

    def add(self, steps: DictTensor) -> None:
        """Store steps or transitions `[n, ...]`, at most one for each step of the data set."""
        self._buffer.add(steps)

    def sample(self, n: int) -> DictTensor:
        """Draw n stored items uniformly, with replacement, on the learner's device."""
        return self._buffer.sample(n).to(self._config.device)

    def state_dict(self) -> dict[str, Any]:
        """The data's checksum, and the state of the sampling."""
        return {"checksum": self._checksum, "random": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the sampling. Raises if the loaded data are not those that were saved."""
        if state["checksum"] != self._checksum:
            raise ValueError(
                f'The data set "{self._id}" has changed since this run was saved. Restore it, or '
                "start a new run from these networks with init_from."
            )
        self._rng.bit_generator.state = state["random"]

    def _open(self) -> Any:
        """Open the local data set, and raise unless it fits the environment."""
        task = self._task
        if not self._id:
            raise ValueError(
                f"{self._config.algorithm} learns from a data set, but dataset is not set. Give a "
                "Minari id, such as --dataset cartpole/expert-v0."
            )
        if task.n_players or self._config.train_wrappers:
            cause = (
                f"{task.name} has several players" if task.n_players else "train_wrappers is set"
            )
            raise ValueError(
                f"{cause}, but an offline run learns from one agent's recorded episodes, and plays "
                "only to evaluate. Give a Gymnasium environment, and no train_wrappers."
            )
        try:
            import minari
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f'{error}: pip install "minari[hdf5]"') from None
        if self._id not in (local := minari.list_local_datasets()):
            raise FileNotFoundError(
                f'There is no data set "{self._id}" in {minari.storage.get_dataset_path()}, which '
                f"has {sorted(local)[:10]}. Write one with to_minari, fetch one with `minari "
                "download`, or set MINARI_DATASETS_PATH."
            )
        source = minari.load_dataset(self._id)
        if not source.total_steps:
            raise ValueError(f'The data set "{self._id}" has no steps. Give another one.')
        recorded = source.observation_space, source.action_space
        for kind, ours, theirs in zip(
            ("observation", "action"), task.spaces, recorded, strict=True
        ):
            if not _fits(ours, theirs, is_action=kind == "action"):
                raise ValueError(
                    f'The {kind} space of the data set "{self._id}" is {theirs}, but that of '
                    f"{task.name} is {ours}. Give the environment that was recorded, with the same "
                    "env_kwargs and wrappers."
                )
        return source

    def _check_and_sum(self, batch: TemporalDictTensor, keys: list[str]) -> None:
        """Raise if these `keys` or the rewards are not finite, and add them to the checksum."""
        mask = batch.mask()
        for key in [*keys, *(f"_{key}" for key in keys if f"_{key}" in batch), "_reward"]:
            values = batch[key][mask]
            if values.is_floating_point() and not values.isfinite().all():
                raise ValueError(
                    f'In the data set "{self._id}", "{key.lstrip("_")}" holds NaN or infinity, '
                    "from which nothing can be learned. Write a data set without those episodes."
                )
            self._checksum = zlib.crc32(values.numpy().data, self._checksum)


def _fits(ours: Space[Any], recorded: Space[Any], is_action: bool) -> bool:
    """Whether values of the `recorded` space mean what they would in `ours`.

    Recorded observations may have more parts, other bounds, and floats of another precision.
    """
    if isinstance(ours, spaces.Dict) and isinstance(recorded, spaces.Dict):
        has_keys = ours.keys() == recorded.keys() if is_action else ours.keys() <= recorded.keys()
        return has_keys and all(_fits(ours[key], recorded[key], is_action) for key in ours)
    if isinstance(ours, spaces.Tuple) and isinstance(recorded, spaces.Tuple):
        pairs = zip(ours, recorded, strict=False)
        return len(ours) == len(recorded) and all(_fits(*pair, is_action) for pair in pairs)
    if isinstance(ours, spaces.Box) and isinstance(recorded, spaces.Box):
        if (ours.shape, ours.dtype.kind) != (recorded.shape, recorded.dtype.kind):
            return False
        return not is_action or np.allclose([ours.low, ours.high], [recorded.low, recorded.high])
    return ours == recorded
