"""Validates the counts, rates and devices that callers pass."""

import numbers
from typing import Any

import numpy as np
import torch


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Return `value` as a Python int. Raises unless it is an integer of at least `minimum`."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    problem = f"{name} is {value!r}. Give an integer of at least {minimum}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(problem)
    if int(value) < minimum:
        raise ValueError(problem)
    return int(value)


def fraction(name: str, value: float) -> float:
    """Return `value` as a Python float. Raises unless it is between 0 and 1."""
    require_fraction(name, value)
    return float(value)


def require_fraction(name: str, value: float) -> None:
    """Raise unless `value` is between 0 and 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}. Give a number from 0 to 1.")


def require_device(device: torch.device) -> None:
    """Raise if this machine does not have `device`. This creates no CUDA context."""
    if device.type == "cpu":
        return
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    if (device.index or 0) >= count:
        raise ValueError(
            f'device is "{device}", but torch {torch.__version__} finds {count} {device.type} '
            'devices here. Use device="cpu", or check the driver and the build of torch.'
        )
