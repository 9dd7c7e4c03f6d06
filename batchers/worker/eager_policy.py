"""The agent's side of a step, in PyTorch. `compiled_policy.py` takes it in ONNX Runtime."""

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


class Policy:
    """Calls the agent on a record's observation, and keeps the agent's state from step to step.

    Attributes:
        first_state: the state before each row's first step in this request, `[rows, ...]` per key.
    """

    def __init__(self, setup: Setup, checks: AgentChecks, streams: Streams) -> None:
        agent, device = setup.agent, setup.device
        self._agent, self._checks, self._streams, self._device = agent, checks, streams, device
        self._load = WeightLoader(agent, setup.weight_layout)
        self._tensor: Callable[[Array], Tensor] = torch.from_numpy
        if device.type != "cpu":
            self._tensor = lambda values: on_device(torch.from_numpy(values), device)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Act with this `state_dict` from now on."""
        self._load(weights)

    def begin(self, request: Request) -> None:
        """Get ready for the rows of `request`."""
        self._agent_info = request.agent_info
        self.first_state: Arrays = {}
        self._unstarted = np.ones(len(request.seeds), bool)  # rows without a first state yet

    def act(self, record: Record) -> None:
        """Read `record.observation`, write `record.output`, and replace `record.state`."""
        if record.starting:
            self._start(record)
        output, record.state = self._forward(record, record.state or {})
        record.write_output(output)
        self._streams.advance()

    def start_episodes(self, record: Record) -> None:
        """Give new episodes their initial state.

        This waits for the episode's first step, so that it uses that step's weights and agent_info.
        """
        record.starting = False
        if record.state is not None and not record.state:
            return  # an agent without memory
        starts = record.observation["episode_start"]
        if np.count_nonzero(starts):
            initial = self._initial_state(record)
            record.state = reset_rows(record.state or initial, initial, self._tensor(starts.copy()))

    def adopt_state(self, record: Record) -> None:
        """Go on from the state of a record that was loaded."""
        if record.state:
            state = self._checks.initial_state(record.state, len(record.envs))
            record.state = {key: tensor.to(self._device) for key, tensor in state.items()}

    def _initial_state(self, record: Record) -> dict[str, Tensor]:
        n = len(record.envs)
        self._streams.begin_draws(first=2**16)  # apart, so that no other row's noise shifts
        initial = self._checks.initial_state(self._agent.initial_state(self._info_of(record), n), n)
        return {key: tensor.to(self._device) for key, tensor in initial.items()}

    def _forward(
        self, record: Record, state: dict[str, Tensor]
    ) -> tuple[Arrays, dict[str, Tensor]]:
        """The outputs and the next state. The agent gets copies, so it may edit or keep them."""
        observation = {key: self._tensor(rows.copy()) for key, rows in record.observation.items()}
        self._streams.begin_draws()
        result = self._agent(unchecked(state), unchecked(observation), self._info_of(record))
        return self._checks.step(result, len(record.envs))

    def _info_of(self, record: Record) -> DictTensor:
        """A new copy of the `agent_info` of the record's rows."""
        info = {key: self._tensor(values[record.row]) for key, values in self._agent_info.items()}
        return unchecked(info)

    def _start(self, record: Record) -> None:
        """Give new episodes their initial state, and note the state that new rows start from."""
        self.start_episodes(record)
        if record.state and np.count_nonzero(self._unstarted):
            new = self._unstarted[record.row]
            if record.kept is not None:
                new &= record.kept
            self._note_first_state(record.state, new, record.row[new])

    def _note_first_state(self, state: dict[str, Tensor], new: Array, rows: Array) -> None:
        """Keep the state at the places that are `new` (bool `[n]`), which start these `rows`."""
        self._unstarted[rows] = False
        for key, tensor in state.items():
            values = tensor.numpy(force=True)
            if key not in self.first_state:
                shape = (len(self._unstarted), *values.shape[1:])
                self.first_state[key] = np.zeros(shape, values.dtype)
            self.first_state[key][rows] = values[new]
