"""Checks the keys, shapes and dtypes that an agent returns, at every step."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..data.arrays import Arrays
from ..data.schema import RESERVED, is_reserved
from ..environments.spaces import Leaf


class AgentChecks:
    """Checks the agent's first result in full, and compares later results with it.

    This keeps a normal step down to one list comparison. The full check, which is slow but gives a
    precise error, runs again only when a key, a shape or a dtype differs.
    """

    def __init__(self, actions: list[Leaf], info_keys: Sequence[str]) -> None:
        self._actions, self._info_keys = actions, info_keys
        # The keys, shapes and dtypes from `forward` that last passed the check, by number of rows.
        self._valid_layouts: dict[int, list[Any]] = {}
        self._valid_initial_layout: list[Any] = []
        self._outputs: dict[str, str] | None = None
        self._state: dict[str, str] | None = None

    def step(self, result: Any, n: int) -> tuple[Arrays, dict[str, Tensor]]:
        """Check what `forward` returned for n rows; return the output arrays and the next state."""
        try:
            output, state = result
            arrays: Arrays = {}
            found: list[Any] = []
            for key, tensor in output.items():
                array = arrays[key] = (tensor if tensor.is_cpu else tensor.cpu()).numpy()
                found += key, array.shape, array.dtype
            for key, tensor in state.items():
                found += key, tensor.shape, tensor.dtype
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return self._check_fully(result, n)
        if found != self._valid_layouts.get(n):
            self._check_fully(result, n)
            self._valid_layouts[n] = found
        return arrays, dict(state.items())

    def initial_state(self, state: Any, n: int) -> dict[str, Tensor]:
        """Check what `initial_state` returned for n rows, and return it as a dict."""
        try:
            found = [n, *((key, tensor.shape, tensor.dtype) for key, tensor in state.items())]
        except AttributeError:
            found = []
        if not found or found != self._valid_initial_layout:
            described = _describe(state, n, "initial_state", "state")
            if self._state is None:
                self._state = described
            _require_same(self._state, described, "state", "initial_state first returned")
            self._valid_initial_layout = found
        return dict(state.items())

    def _check_fully(self, result: Any, n: int) -> tuple[Arrays, dict[str, Tensor]]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"forward returned a {type(result).__name__}, not a pair. Return the outputs and "
                'the next state: return {"action": action}, state.'
            )
        output, state = result[0], {} if result[1] is None else result[1]
        described = _describe(output, n, "forward", "output", self._actions)
        if self._outputs is None:
            self._check_names(output)
            self._outputs = described
        _require_same(self._outputs, described, "output", "the first step returned")
        next_state = _describe(state, n, "forward", "state")
        _require_same(self._state or {}, next_state, "state", "initial_state returned")
        arrays = {}
        for key, tensor in output.items():
            try:
                arrays[key] = tensor.numpy(force=True)
            except TypeError:
                raise TypeError(
                    f'The output "{key}" is {tensor.dtype} ({tensor.layout}), which NumPy cannot '
                    "store. Return a dense tensor, converted with .float()."
                ) from None
        return arrays, dict(state.items())

    def _check_names(self, output: Mapping[str, Tensor]) -> None:
        for key in output:
            if is_reserved(key) or key in self._info_keys:
                raise ValueError(
                    f'The output name "{key}" is reserved, as are {sorted(RESERVED)}, the '
                    'info_keys, and names that start with "_". Choose another name.'
                )


def _describe(
    tensors: Any, n: int, method: str, what: str, actions: Sequence[Leaf] = ()
) -> dict[str, str]:
    """Check that every value is a tensor of n rows; return each key's shape and dtype as text."""
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"{method} returned a {type(tensors).__name__} as the {what}. Return a dict of tensors."
        )
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not isinstance(tensor, Tensor):
            raise TypeError(
                f'The {what} "{key}" is a {type(tensor).__name__}. Return tensors under flat '
                'string keys, such as "action" or "action/fire".'
            )
    for leaf in actions:
        _check_action(leaf, tensors, n)
    for key, tensor in tensors.items():
        if tensor.shape[:1] != (n,):
            raise ValueError(
                f'The {what} "{key}" has shape {list(tensor.shape)}, but the batch has {n} rows. '
                f"Have {method} return [{n}, ...]: one row per environment."
            )
    return {
        k: f"[{', '.join(['n', *map(str, v.shape[1:])])}] {v.dtype}" for k, v in tensors.items()
    }


def _check_action(leaf: Leaf, output: Mapping[str, Tensor], n: int) -> None:
    shape = [n, *leaf.shape]
    if leaf.key not in output:
        raise ValueError(
            f'The agent returned {list(output)}, but no "{leaf.key}". Return "{leaf.key}" with '
            f"shape {shape}, for {leaf.space}."
        )
    action = output[leaf.key]
    if list(action.shape) != shape:
        raise ValueError(
            f'"{leaf.key}" has shape {list(action.shape)}, but {n} environments with {leaf.space} '
            f"need {shape}. Return one action per row; squeeze(-1) or unsqueeze(-1) may be missing."
        )
    if action.is_floating_point() != (leaf.dtype.kind == "f") or action.is_complex():
        raise TypeError(
            f'"{leaf.key}" is {action.dtype}, but {leaf.space} takes {leaf.dtype}. '
            f"Convert it with {'.float()' if leaf.dtype.kind == 'f' else '.long()'}."
        )


def _require_same(expected: dict[str, str], found: dict[str, str], what: str, source: str) -> None:
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise ValueError(
                f'The {what} "{key}" is {found.get(key, "missing")}, but {source} '
                f"{expected.get(key, 'no such key')}. Keep the keys, shapes and dtypes the same "
                "at every step."
            )
