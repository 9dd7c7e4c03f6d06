"""The user's `callbacks`, which are called after each iteration and can influence training."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from batchers import TemporalDictTensor

from ..settings.names import name_of
from .attributes import Snapshot, restored, snapshot
from .learner import BaseLearner

_SIGNATURE = "(step, batch, batcher, learner)"


class Callbacks:
    """Makes, calls and saves the callbacks of a run.

    Args:
        parts: each callback with its keyword arguments. A class is instantiated with them, and a
            function gets them at each call.
    """

    def __init__(self, parts: Sequence[tuple[Any, dict[str, Any]]]) -> None:
        self._callbacks = [_make_callback(part, keywords) for part, keywords in parts]

    def __len__(self) -> int:
        return len(self._callbacks)

    def __call__(
        self, step: int, batch: TemporalDictTensor | None, batcher: Any, learner: BaseLearner
    ) -> bool:
        """Call each callback in order. Returns whether any of them asked to end the run."""
        answers = [callback(step, batch, batcher, learner) for callback in self._callbacks]
        return any(answer is not None and not answer for answer in answers)

    def state_dict(self, learner: BaseLearner) -> list[Snapshot]:
        """Each callback's `state_dict`, or else its plain attributes."""
        saved_elsewhere = {id(learner), *map(id, vars(learner).values())}
        return [snapshot(callback, saved_elsewhere) for callback in self._callbacks]

    def load_state_dict(self, state: Sequence[Snapshot]) -> None:
        """Restore what `state_dict` returned."""
        if len(state) != len(self):
            raise ValueError(
                f"The run was trained with {len(state)} callbacks, and now has {len(self)}. Give "
                "the same ones, in the same order."
            )
        for callback, saved in zip(self._callbacks, state, strict=True):
            restored(callback, saved)


class WaitingBatcher:
    """The batcher that callbacks get. A call to the environments first waits for all requests.

    The batches of those requests are kept for the learner, so a change to the environments takes
    effect at the same batch in every run.
    """

    def __init__(self, batcher: Any, wait: Callable[[], None]) -> None:
        self._batcher, self._wait = batcher, wait

    def __getattr__(self, name: str) -> Any:
        if name in ("call", "get_attr", "set_attr"):
            self._wait()
        return getattr(self._batcher, name)


def _make_callback(part: Any, keywords: dict[str, Any]) -> Callable[..., Any]:
    callback: Any
    try:
        if inspect.isclass(part):
            callback = part(**keywords)
        else:
            callback = functools.partial(part, **keywords) if keywords else part
        inspect.signature(callback).bind(*[None] * 4)
    except TypeError as error:
        raise ValueError(
            f"The callback {name_of(part)} has the wrong signature: {error}. Give a function of "
            f"{_SIGNATURE}, or a class whose __call__ takes those, with its arguments as [name, "
            "keywords]."
        ) from error
    return callback
