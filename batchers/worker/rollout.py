"""The step loop. Both batchers and every back end play their steps here."""

from collections.abc import Callable

from ..environments.simulator import Simulator
from ..streams import Streams
from .checks import AgentChecks
from .compiled import CompiledPolicy
from .messages import Reply, Request, Setup
from .policy import Policy
from .record import Record
from .schedule import Schedule
from .slot import Slot


class Rollout:
    """Plays requests in one worker's environments. Its parts remember where the episodes stand."""

    def __init__(self, setup: Setup, simulator: Simulator) -> None:
        self.simulator = simulator
        self.record = Record(simulator.schema)
        self.streams = Streams(simulator.n, setup.device)
        self.schedule = Schedule(simulator, self.streams, setup.episode_limit)
        checks = AgentChecks(simulator.actions.leaves, setup.info_keys)
        self.policy = (CompiledPolicy if setup.compile else Policy)(setup, checks, self.streams)

    def begin(self, request: Request, slot: Slot, cancelled: Callable[[], bool]) -> None:
        """Get every part ready for `request`."""
        self.schedule.begin(request, self.record, cancelled)
        self.policy.begin(request)
        slot.clear(self.record.schema, len(request.seeds) * (request.n_timesteps or 1))

    def play(self, request: Request, slot: Slot) -> Reply:
        """Write the steps of the request that has begun into `slot`."""
        record, schedule = self.record, self.schedule
        policy, simulator = self.policy, self.simulator
        with self.streams:
            while schedule.wants_steps():
                policy.act(record)  # reads the observation, writes the outputs
                simulator.step(record)  # reads the action, writes what it produced
                slot.append(record)
                schedule.advance(record)  # episodes end, rows begin

        return Reply(
            id=request.id,
            schema=slot.schema,
            n_steps=slot.n_steps,
            lockstep=schedule.lockstep,
            first_state=policy.first_state,
            running=schedule.finish(record),
            info_keys=simulator.infos.report(),
        )
