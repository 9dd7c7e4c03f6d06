"""The worker's side of a batcher's `call` and `set_attr`.

Arguments and results are always pickled, so they are copies on every back end, even in threads.
"""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle


class Outcome(NamedTuple):
    """What one worker's environments returned, or what one of them raised."""

    pickled: bytes
    traceback: str | None  # `None` if nothing was raised


def capture_outcome(call: Callable[..., Any], pickled: bytes) -> Outcome:
    """Run `call` on the `pickled` arguments, catching any exception so that the worker survives."""
    try:
        return Outcome(cloudpickle.dumps(call(*pickle.loads(pickled))), None)
    except Exception as error:
        text = traceback.format_exc()
        try:
            pickle.loads(raised := cloudpickle.dumps(error))
        except Exception:  # many exception classes cannot be unpickled
            raised = pickle.dumps(RuntimeError(repr(error)))
        return Outcome(raised, text)
