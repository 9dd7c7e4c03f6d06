"""The current step of a worker's environments. Every step overwrites it in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import Array, Arrays, opaque
from ..data.schema import Schema, columns_of, copy_steps, step_dtype

_SAVED_FIELDS = ("row", "episode_return", "episode_length")


class Record:
    """The current step, with one entry for each of the n environments that are still playing.

    An *index* into a record is a position from 0 to n - 1. It is not the environment's number,
    since environments leave the record when they finish: `envs` maps one to the other.

    The arrays below are views `[n, ...]` of one structured array, `steps`, so storing a step takes
    a single copy. The views are replaced whenever the schema or n changes, so look them up each
    time instead of keeping a reference.

    Attributes:
        envs: the number, within this worker, of the environment at each index.
        row: the row of the request that each environment is playing.
        observation: what the agent sees, by key.
        output: what the agent returned, by key.
        next_observation: what the step produced, under the keys of `observation`.
        terminated: whether the step reached a terminal state.
        truncated: whether the step reached a time limit.
        episode_return: the sum of the episode's rewards so far, including this step's.
        episode_length: the number of the episode's steps so far, including this one.
        ended: the indices at which this step ended an episode, or `None` if it ended none.
        kept: bool `[n]`, true where this step is to be stored; `None` if it is stored everywhere.
        state: the agent's hidden state, or `None` until `initial_state` has been called.
        starting: whether this step may be the first of an episode or of a row.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.clear([])

    def clear(self, envs: list[int]) -> None:
        """Discard everything, and allocate an entry for each of `envs`."""
        self.envs = envs
        self.ended: Array | None = None
        self.kept: Array | None = None
        self.state: dict[str, Tensor] | None = None
        self.starting = True
        self._bind_views(np.zeros(len(envs), step_dtype(self.schema)))

    def carry_over(self) -> None:
        """Move on to the next step: `next_observation` becomes `observation`."""
        self._observation_bytes[...] = self._next_observation_bytes
        self.kept = None
        if self.ended is not None:
            self.terminated[...] = self.truncated[...] = False

    def skip(self, indices: Array) -> None:
        """Mark the coming step at these indices as one that is played but not stored."""
        if self.kept is None:
            self.kept = np.ones(len(self.envs), bool)
        self.kept[indices] = False

    def shrink(self, indices: Array) -> None:
        """Keep only the entries at these indices."""
        self.envs, self.kept = [self.envs[index] for index in indices.tolist()], None
        if self.state:
            self.state = {key: rows[torch.from_numpy(indices)] for key, rows in self.state.items()}
        self._bind_views(self.bytes[indices].view(self.steps.dtype))

    def make_room(self, observed: Arrays) -> None:
        """Add an observation column for each of these arrays, or change its dtype to match.

        The shape of an info entry is unknown until the first reset, and a later value may need a
        wider dtype.
        """
        for key, values in observed.items():
            if key not in self.observation or self.observation[key].dtype != values.dtype:
                columns = columns_of(self.observation | {key: values})
                self.change_schema(self.schema._replace(observed=columns))

    def write_output(self, output: Arrays) -> None:
        """Copy the agent's outputs into the record. The first call creates their columns."""
        if not self.output:
            self.change_schema(self.schema._replace(outputs=columns_of(output)))
        for key, column in self.output.items():
            column[...] = output[key]

    def state_dict(self) -> dict[str, Any]:
        """Everything that the next step depends on."""
        return {
            "envs": self.envs,
            "clipped": self.schema.clipped,
            "observation": self.observation,
            "state": self.state and {k: v.numpy(force=True) for k, v in self.state.items()},
            **{name: self.steps[name] for name in _SAVED_FIELDS},
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Record":
        """Rebuild a record from its `state_dict`."""
        record = cls(Schema(columns_of(state["observation"]), (), state["clipped"]))
        record.clear(state["envs"])
        for key, values in state["observation"].items():
            record.observation[key][...] = values
        for name in _SAVED_FIELDS:
            record.steps[name] = state[name]
        saved = state["state"]
        record.state = saved and {key: torch.from_numpy(rows) for key, rows in saved.items()}
        return record

    def change_schema(self, schema: Schema) -> None:
        """Switch to a schema with more columns or wider dtypes, keeping the current values."""
        steps = np.zeros(len(self.envs), step_dtype(schema))
        copy_steps(self.steps, steps)
        self.schema = schema
        self._bind_views(steps)

    def _bind_views(self, steps: Array) -> None:
        def by_key(part: Array) -> Arrays:
            return {key: part[key] for key in part.dtype.names or ()}

        self.steps, self.bytes = steps, opaque(steps)
        self.observation = by_key(steps["observation"])
        self.output = by_key(steps["output"])
        self.next_observation = by_key(steps["next_observation"])
        self.row = steps["row"]
        self.terminated, self.truncated = steps["terminated"], steps["truncated"]
        self.episode_return, self.episode_length = steps["episode_return"], steps["episode_length"]
        self._observation_bytes = opaque(steps["observation"])
        self._next_observation_bytes = opaque(steps["next_observation"])
