"""An agent's values outside its `state_dict`: numbers, flags, arrays and unregistered tensors.

`ChangeTracker` finds what the caller has changed, and `ChangeLoader` applies it in a worker. The
*caller* is the user's program, which owns the batcher. A snapshot of the agent has a `Part` at each
path. Its `value` is the live object, its `form` is the type and shape, and its `content` is
comparable data, or `None` for a value that cannot be sent.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from .bytecode import Usage
from .snapshot import MISSING, Part, Path, Snapshot, View, dotted, get, put, same_part


class Change(NamedTuple):
    """The latest value at one path. Updates that changed something are numbered from 1."""

    update: int  # the update that set this value
    by_caller: int  # the last update in which the caller, not `forward`, changed it
    pickled: bytes


class ChangeTracker:
    """The caller's side: finds what has changed in the agent since the batcher was created.

    The agent's own `forward` also changes it when the learner calls it: it may count steps, fill a
    cache or keep its last output. Each worker's copy does the same for itself, so such a change is
    an error only where a compiled graph would miss it.

    A change is attributed to `forward` if it happened during `replay`, or if the bytecode of
    `forward` writes a name on its path.

    Attributes:
        views: tensors such as `self.w_t = self.w.T`, by path. A worker recreates them.
        usage: the names that the agent's `forward` reads and writes.
    """

    def __init__(self, agent: nn.Module, compiled: bool) -> None:
        self._agent, self._compiled = agent, compiled
        self._scratch: set[Path] = set()  # paths at which `forward` has changed a type or shape
        self._sent = self._latest = self._take_snapshot(agent)
        # The values that `replay` has changed since `_sent` was taken.
        self._replayed: dict[Path, Part | None] = {}
        self._changes: dict[Path, Change] = {}
        self._encoded, self._count = torch.zeros(0, dtype=torch.uint8), 0
        parts = self._sent.parts
        self.views = {path: p.form for path, p in parts.items() if isinstance(p.form, View)}
        values = [part.value for part in parts.values() if part.content is None]
        self.usage = Usage(values, ["forward", "forward_sequence", "initial_state"])
        self._modules = set(map(id, agent.modules()))
        # A compiled graph reads parameters and buffers from their memory at every step. Every other
        # value is a constant in it.
        self._registered = {name for name, _ in agent.named_buffers(remove_duplicate=False)}
        self._registered |= {name for name, _ in agent.named_parameters(remove_duplicate=False)}

    def encode(self, agent: nn.Module | None) -> Tensor:
        """Pickle all changes so far, after looking for new ones in `agent`.

        With `None`, this looks at the agent that the batcher was created with.

        Raises:
            ValueError: a change cannot be applied to the workers' copies. Nothing is recorded then.
        """
        if self._compiled:
            for path in self.views:
                self._require_graph_input(path)
        now = self._current_snapshot(self._agent if agent is None else agent)
        if now is self._sent:
            return self._encoded
        scratch, to_send = set(self._scratch), {}
        for path in now.changes_since(self._sent):
            if any(path[:end] in scratch for end in range(1, len(path))):
                continue
            old, new = self._sent.parts.get(path), now.parts.get(path)
            replayed = path in self._replayed and same_part(self._replayed[path], new)
            from_forward = replayed or not self.usage.written.isdisjoint(path)
            if new is None and get(now.root, path) is not MISSING:
                continue  # it is now of a type that snapshots ignore, such as an optimizer
            keeps_form = path in scratch or (old and new and old.form == new.form)
            if new and new.content is not None and keeps_form:  # so the value can be sent
                computed = isinstance(new.value, Tensor) and not new.value.is_leaf
                if self._compiled and from_forward and new.value is not None:
                    # A graph needs neither an output that `forward` merely stores, nor a cache,
                    # which it computes for itself. A cache that was reset to None still counts.
                    is_stored_output = computed or self.usage.read.isdisjoint(path)
                    is_cache = path in scratch or (old and old.value is None)
                    if is_stored_output or is_cache:
                        continue
                if self._compiled:
                    self._require_graph_input(path)
                # A matching name alone is no proof: the caller may set what `forward` also writes.
                surely_by_forward = replayed or (from_forward and computed)
                to_send[path] = new.value, surely_by_forward
            elif from_forward or path in scratch:
                scratch.add(path)
            else:
                raise ValueError(_error_message(path, old, new))
        if to_send:
            self._record(to_send)
        self._scratch, self._sent, self._replayed = scratch, now, {}
        return self._encoded

    def tracks(self, agent: nn.Module) -> bool:
        """Whether calling `agent` may change the tracked agent, because they share a module."""
        return agent is self._latest.root or not self._modules.isdisjoint(
            map(id, (agent, *agent.children()))
        )

    @contextlib.contextmanager
    def forward_runs(self) -> Iterator[None]:
        """A context in which every change to the agent is attributed to its `forward`."""
        before = self._current_snapshot(self._latest.root)
        try:
            yield
        finally:
            after = self._current_snapshot(before.root)
            for path in after.changes_since(before) if after is not before else ():
                known = self._replayed.get(path, self._sent.parts.get(path))
                # A value that the caller had already changed stays attributed to the caller.
                if same_part(known, before.parts.get(path)):
                    self._replayed[path] = after.parts.get(path)

    def _current_snapshot(self, agent: nn.Module) -> Snapshot:
        if agent is not self._latest.root or not self._latest.is_current():
            self._latest = self._take_snapshot(agent)
        return self._latest

    def _take_snapshot(self, agent: nn.Module) -> Snapshot:
        return Snapshot(agent, agent.state_dict(keep_vars=True), self._scratch)

    def _require_graph_input(self, path: Path) -> None:
        if dotted(path) not in self._registered:
            raise ValueError(
                f'The agent\'s "{dotted(path)}" changes, but is not a parameter or buffer, so a '
                "compiled graph would keep its first value. Give it as agent_info, register it "
                "with register_buffer, keep layers in an nn.ModuleList, or leave compile=True out."
            )

    def _record(self, to_send: dict[Path, tuple[Any, bool]]) -> None:
        self._count += 1
        for path, (value, by_forward) in to_send.items():
            if isinstance(value, Tensor):
                value = value.detach().to("cpu", copy=True)
            earlier = self._changes[path].by_caller if path in self._changes else 0
            by_caller = earlier if by_forward else self._count
            self._changes[path] = Change(self._count, by_caller, cloudpickle.dumps(value))
        encoded = bytearray(cloudpickle.dumps(self._changes))
        self._encoded = torch.from_numpy(np.frombuffer(encoded, np.uint8))


class ChangeLoader:
    """A worker's side: applies each change only once, so that `forward` may change it further."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent, self._updates = agent, dict[Path, int]()
        parts = Snapshot(agent, agent.state_dict(keep_vars=True)).parts
        # A hash of each value as it came from the caller.
        self._sent_hashes = {path: hash(part.content) for path, part in parts.items()}

    def __call__(self, encoded: Tensor) -> None:
        changes: dict[Path, Change] = pickle.loads(encoded.numpy().data) if len(encoded) else {}
        for path, change in changes.items():
            last, self._updates[path] = self._updates.get(path, 0), change.update
            if change.update <= last or get(self._agent, path[:-1]) is MISSING:
                continue
            # A change by the caller is always applied. A change by the learner's `forward`, such as
            # a running mean in train mode, is applied only if this worker's `forward` has left the
            # value alone. So a worker keeps its own step counter, for example.
            if change.by_caller > last or self._hash(path) == self._sent_hashes.get(path):
                put(self._agent, path, pickle.loads(change.pickled))
                self._sent_hashes[path] = self._hash(path)

    def _hash(self, path: Path) -> int:
        part = Snapshot(get(self._agent, path), {}).parts.get(())
        return hash(part and part.content)


def _error_message(path: Path, old: Part | None, new: Part | None) -> str:
    if old is None or new is None:
        what = "is new" if old is None else "has been deleted"
    elif (was := _describe(old.value)) != (now := _describe(new.value)):
        what = f"has changed from {was} to {now}"
    else:
        what = (
            "has been replaced, or has other hooks"
            if isinstance(new.value, nn.Module)
            else "has changed"
        )
    name = f'The agent\'s "{dotted(path)}"' if path else "The agent"
    return (
        f"{name} {what}, which cannot be applied to the workers' copies. update sends only "
        "numbers, flags, and arrays and tensors of a fixed shape, and only those that the agent "
        "had when the batcher was made. Pass values that vary as agent_info, keep values that do "
        "not affect the actions outside the agent, or make a new batcher."
    )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"shape {list(value.shape)}"
    if isinstance(value, list | tuple | set):
        return f"length {len(value)}"
    if value is None or isinstance(value, str | int | float):
        return repr(value)[:60]
    return str(getattr(value, "__name__", f"a {type(value).__name__}"))
