"""The agent's part of a step, run in PyTorch. `compiled_policy.py` runs it in ONNX Runtime."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ..core.agent import reset_rows
from ..core.random_streams import Streams
from ..data.arrays import Array, Arrays
from ..data.dict_tensor import DictTensor, on_device, unchecked
from ..weights.layout import WeightLoader
from .agent_checks import AgentChecks
from .messages import Request, Setup
from .record import Record

# In bytes per row. A batch of whole episodes leaves out a state of this size, such as a KV cache,
# because `replay` can get it from `initial_state`.
LARGE_STATE = 2**14


class Policy:
    """Calls the agent on a record's observation, and keeps the agent's state from step to step.

    Attributes:
        first_state: the state before each row's first step in this request, `[rows, ...]` per key.
        left_out: the keys of the state that this request's batch does not store.
    """

    def __init__(self, setup: Setup, checks: AgentChecks, streams: Streams) -> None:
        agent, device = setup.agent, setup.device
        self._agent, self._checks, self._streams, self._device = agent, checks, streams, device
        self._weight_loader = WeightLoader(agent, setup.weight_layout)
        self._to_tensor: Callable[[Array], Tensor] = torch.from_numpy
        if device.type != "cpu":
            self._to_tensor = lambda values: on_device(torch.from_numpy(values), device)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Act with this `state_dict` from now on."""
        self._weight_loader(weights)

    def begin(self, request: Request) -> None:
        """Prepare for the rows of `request`."""
        self._agent_info = request.agent_info
        self.first_state: Arrays = {}
        self._unstarted = np.ones(len(request.seeds), bool)  # rows without a first state yet
        self.left_out: set[str] = set()
        self._may_leave_out = request.n_timesteps is None  # every row starts with an episode

    def act(self, record: Record) -> None:
        """Read `record.observation`, write `record.output`, and replace `record.state`."""
        if record.starting:
            self._start(record)
        output, record.state = self._forward(record, record.state or {})
        record.write_output(output)
        self._streams.advance()

    def start_episodes(self, record: Record) -> None:
        """Give new episodes their initial state.

        This is done at the episode's first step, not at the reset, because the two may fall in
        different requests, and `initial_state` must see the weights and `agent_info` of the step.
        """
        record.starting = False
        if record.state is not None and not record.state:
            return  # the agent has no hidden state
        starts = record.observation["episode_start"]
        if np.count_nonzero(starts):
            initial = self._initial_state(record, first_draw=2**16)
            if self._may_leave_out:
                self.left_out, self._may_leave_out = self._reproducible(initial, record), False
            mask = self._to_tensor(starts.copy())
            record.state = reset_rows(record.state or initial, initial, mask)

    def restore_state(self, record: Record) -> None:
        """Check the agent's state in a record from a checkpoint, and move it to the device."""
        if record.state:
            state = self._checks.initial_state(record.state, len(record.envs))
            record.state = {key: tensor.to(self._device) for key, tensor in state.items()}

    def _reproducible(self, initial: dict[str, Tensor], record: Record) -> set[str]:
        """If the state is large, its keys that come out the same with other random draws."""
        if sum(tensor.nbytes for tensor in initial.values()) < LARGE_STATE * len(record.envs):
            return set()
        again = self._initial_state(record, first_draw=2**17)
        return {key for key, tensor in initial.items() if tensor.equal(again[key])}

    def _initial_state(self, record: Record, first_draw: int) -> dict[str, Tensor]:
        n = len(record.envs)
        # Number these draws separately, so that one row's reset does not shift the noise that
        # `forward` draws for the other rows.
        self._streams.begin_draws(first_draw)
        returned = self._agent.initial_state(self._agent_info_for(record), n)
        initial = self._checks.initial_state(returned, n)
        return {key: tensor.to(self._device) for key, tensor in initial.items()}

    def _forward(
        self, record: Record, state: dict[str, Tensor]
    ) -> tuple[Arrays, dict[str, Tensor]]:
        """Return the outputs and the next state. The agent gets copies that it may edit or keep."""
        observation = {
            key: self._to_tensor(rows.copy()) for key, rows in record.observation.items()
        }
        self._streams.begin_draws()
        result = self._agent(unchecked(state), unchecked(observation), self._agent_info_for(record))
        return self._checks.step(result, len(record.envs))

    def _agent_info_for(self, record: Record) -> DictTensor:
        """A new copy of the `agent_info` of the record's rows."""
        info = {
            key: self._to_tensor(values[record.row]) for key, values in self._agent_info.items()
        }
        return unchecked(info)

    def _start(self, record: Record) -> None:
        """Give new episodes their initial state, and save the state that new rows start from."""
        self.start_episodes(record)
        if record.state and np.count_nonzero(self._unstarted):
            new = self._unstarted[record.row]
            if record.kept is not None:
                new &= record.kept
            self._save_first_state(record.state, new, record.row[new])

    def _save_first_state(self, state: dict[str, Tensor], new: Array, rows: Array) -> None:
        """Save the state where `new` (bool `[n]`) is true as the first state of these `rows`."""
        self._unstarted[rows] = False
        for key, tensor in state.items():
            if key in self.left_out:
                continue
            values = tensor.numpy(force=True)
            if key not in self.first_state:
                shape = (len(self._unstarted), *values.shape[1:])
                self.first_state[key] = np.zeros(shape, values.dtype)
            self.first_state[key][rows] = values[new]
