"""The state that an environment keeps across episodes, as saved in a batcher's `state_dict`.

A *layer* is the environment itself or one of its wrappers. The state consists of every layer that
has `state_dict` and `load_state_dict` methods, the statistics of Gymnasium's normalising wrappers,
and the attributes that `set_attr` has set.
"""

import collections
import contextlib
import copy
import hashlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium import wrappers

from ..data.encoding import UnsavableError, decode, encode

# The vector NormalizeReward also has running returns, but it clears them at every reset.
STATISTICS: dict[type, tuple[str, ...]] = {
    wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    wrappers.NormalizeObservation: ("obs_rms",),
    wrappers.vector.NormalizeReward: ("return_rms",),
    wrappers.vector.NormalizeObservation: ("obs_rms",),
}

# A larger attribute (in bytes) is not copied at every reset: the value that was set is used.
_MAX_SNAPSHOT_BYTES = 2**16
_NOT_STATE = {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "_np_random_seed"}

State = dict[str, dict[str, Any]]  # "layers" by label, and "attributes" by name


class EnvState:
    """Saves and loads the state of one environment, game or vector environment.

    Attributes:
        is_empty: whether there is nothing to save, as for most environments.
        has_state_dict: whether any layer has a `state_dict` method.
        was_reset: whether an episode has begun. The simulator sets it.
    """

    def __init__(self, env: Any) -> None:
        self._layers = layers_of(env)
        self._stateful: dict[str, Any] = {}
        counts = collections.Counter[str]()
        for layer in reversed(self._layers):
            saved = layer if _has_state_methods(layer) else _Statistics.of(layer)
            if saved is not None:
                counts[name := type(layer).__name__] += 1
                self._stateful[name if counts[name] == 1 else f"{name} {counts[name]}"] = saved
        self.is_empty, self.has_state_dict = (
            not self._stateful,
            any(map(_has_state_methods, self._layers)),
        )
        self.was_reset = False
        # The pickled value that each attribute was last set to.
        self.given: dict[str, bytes | None] = {}
        self._originals: dict[str, Any] = {}  # each attribute's value before it was first set

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute to a copy of `value`, and include it in the saved state from now on."""
        holder = self.holder_of(name)
        originals = {name: getattr(holder, name)} if hasattr(holder, name) else {}
        setattr(holder, name, copy.deepcopy(value))
        if name not in self.given:
            self._originals |= originals
        self.given[name], self.is_empty = _pickled(lambda: value), False

    def holder_of(self, name: str) -> Any:
        """The layer that has this attribute, or else the environment inside all wrappers."""
        # Gymnasium searches from the outermost wrapper. PettingZoo's wrappers forward every
        # attribute, so there we search from the innermost layer.
        layers = self._layers if isinstance(self._layers[0], gym.Env) else self._layers[::-1]
        return next((layer for layer in layers if hasattr(layer, name)), self._layers[-1])

    def snapshot(self) -> State:
        """A fast copy of the state, for `encode_snapshot`. It omits what cannot be copied."""
        layers = {
            label: layer.state_dict() if type(layer) is _Statistics else _pickled(layer.state_dict)
            for label, layer in self._stateful.items()
        }
        attributes = {
            name: given if len(given or b"") > _MAX_SNAPSHOT_BYTES else self._pickled_attr(name)
            for name, given in self.given.items()
        }
        return {"layers": layers, "attributes": attributes}

    def state_dict(self, problems: list[str]) -> State:
        """The encoded state. Whatever cannot be saved is omitted, and reported in `problems`."""
        state: State = {"layers": dict.fromkeys(self._stateful), "attributes": {}}
        for label, layer in self._stateful.items():
            try:
                state["layers"][label] = {
                    _kind(layer): encode(layer.state_dict(), f"{label}.state_dict()")
                }
            except UnsavableError as error:
                problems.append(unsavable_message(error))
            except Exception as error:
                if self.was_reset:  # many environments lack their attributes before the first reset
                    problems.append(f"{label}.state_dict() raised {error!r}.")
        for name, given in self.given.items():
            where = f'the attribute "{name}", which set_attr has set,'
            try:
                state["attributes"][name] = encode(getattr(self.holder_of(name), name), where)
            except (UnsavableError, AttributeError) as error:
                # A property may have turned a plain value into an object, or have no getter.
                plain = encode_snapshot({"attributes": {name: given}})["attributes"]
                state["attributes"] |= plain
                problems += [] if plain else [unsavable_message(error)]
        return state

    def load_state_dict(self, state: State) -> None:
        """Restore an encoded state. A layer that has no entry in it is left unchanged."""
        for name in self.given.keys() - state["attributes"].keys():
            del self.given[name]
            if name in self._originals:
                setattr(self.holder_of(name), name, self._originals.pop(name))
        for name, encoded in state["attributes"].items():
            value = decode(encoded)
            # A property's setter may have side effects, so call it only if the value differs.
            if name not in self.given or self._pickled_attr(name) != _pickled(lambda v=value: v):  # type: ignore[misc]
                self.set_attr(name, value)
        for label, encoded in state["layers"].items():
            if encoded is not None and label in self._stateful:
                self._stateful[label].load_state_dict(decode(*encoded.values()))

    def digest(self) -> str | None:
        """A hash of every attribute of every layer, or `None` if one cannot be encoded."""
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5)
        pickler.fast = True  # no memo, so the bytes depend on values and not on object identity
        for layer in self._layers:
            for name, value in sorted(vars(layer).items()):
                is_part = isinstance(value, gym.Env | gym.Space)
                is_code = callable(value) and not hasattr(value, "state_dict")
                if name not in _NOT_STATE and not is_part and not is_code:
                    try:
                        pickler.dump((name, encode(value, name)))
                    except (UnsavableError, RecursionError):
                        return None
        return hashlib.sha256(file.getbuffer()).hexdigest()

    def set_elapsed_steps(self, n_steps: int) -> None:
        """Set the step counter of every `TimeLimit` wrapper."""
        for layer in self._layers:
            if isinstance(layer, wrappers.TimeLimit):
                vars(layer)["_elapsed_steps"] = n_steps

    def _pickled_attr(self, name: str) -> bytes | None:
        return _pickled(lambda: getattr(self.holder_of(name), name))


class EpisodeStart:
    """The state that an episode started from, and the attributes that were set while it ran."""

    def __init__(self, env: EnvState, resumable: bool) -> None:
        self._env, self._changes = env, list[tuple[int, State]]()
        self._snapshot = env.snapshot() if resumable and not env.is_empty else {}
        env.was_reset = True

    def note_set_attr(self, step: int, name: str) -> None:
        """Record that the attribute `name` was set after `step` steps of the episode."""
        self._changes.append((step, {"attributes": {name: self._env.given[name]}}))

    def state_dict(self) -> dict[str, Any]:
        """The `state` for `EnvState.load_state_dict`, and the `changes` for `repeat_changes`."""
        changes = [
            (step, name, value)
            for step, change in self._changes
            for name, value in encode_snapshot(change)["attributes"].items()
        ]
        return {"state": encode_snapshot(self._snapshot), "changes": changes}

    def repeat_changes(self, changes: list[tuple[int, str, Any]], step: int) -> None:
        """During a replay, set the attributes that were originally set after `step` steps."""
        for when, name, value in changes:
            if when == step:
                self._env.set_attr(name, decode(value))
                self.note_set_attr(step, name)


def encode_snapshot(snapshot: State) -> State:
    """Encode an `EnvState.snapshot` in the format of `state_dict`, omitting unsavable values."""

    def encoded(part: str) -> Iterator[tuple[str, Any]]:
        for name, value in snapshot.get(part, {}).items():
            if value is not None:
                with contextlib.suppress(UnsavableError):
                    yield name, encode(pickle.loads(value) if type(value) is bytes else value, name)

    layers = {label: {"snapshot": value} for label, value in encoded("layers")}
    return {"layers": layers, "attributes": dict(encoded("attributes"))}


def is_statistics(layer: dict[str, Any]) -> bool:
    """Whether a layer's entry in a saved state belongs to a Gymnasium normalising wrapper."""
    return "statistics" in layer


def unsavable_message(error: Exception) -> str:
    """The message, with the fix, for a value that cannot be encoded."""
    return (
        f"{error}, which a checkpoint cannot hold. Use numbers, text, arrays, tensors and random "
        "generators, alone or in lists, tuples, sets and dicts."
    )


def layers_of(env: Any) -> list[Any]:
    """`env` and everything that it wraps, from the outermost wrapper inwards."""
    layers, core = [env], env.unwrapped
    while layers[-1] is not core:
        inner = vars(layers[-1]).get("env", vars(layers[-1]).get("aec_env", core))
        layers.append(inner)
    return layers


class _Statistics:
    """Adds `state_dict` and `load_state_dict` to one of Gymnasium's normalising wrappers."""

    def __init__(self, wrapper: Any, names: tuple[str, ...]) -> None:
        self._wrapper, self._names = wrapper, names

    @classmethod
    def of(cls, layer: Any) -> "_Statistics | None":
        kinds = (names for kind, names in STATISTICS.items() if isinstance(layer, kind))
        return next((cls(layer, names) for names in kinds), None)

    def state_dict(self) -> dict[str, Any]:
        # A shallow copy is enough, since an update replaces the arrays.
        return {name: copy.copy(getattr(self._wrapper, name)) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._names:
            if hasattr(current := getattr(self._wrapper, name), "__dict__"):
                vars(current).update(vars(state[name]))  # several wrappers may share that object
            else:
                setattr(self._wrapper, name, state[name])


def _kind(layer: Any) -> str:
    return "statistics" if type(layer) is _Statistics else "state_dict"


def _has_state_methods(layer: Any) -> bool:
    """Check the layer's class, because a wrapper may forward the methods of what it wraps."""
    return all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def _pickled(get: Callable[[], Any]) -> bytes | None:
    """Pickle `get()`, which is the fastest deep copy, or return `None` if that fails.

    A failure must not stop a batcher whose state is never saved.
    """
    try:
        return cloudpickle.dumps(get())  # type: ignore[no-any-return]
    except Exception:
        return None
