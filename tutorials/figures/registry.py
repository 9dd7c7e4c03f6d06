"""The table of the lessons' figures, and the decorators that fill it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

from ..showing import show_animation, show_figure

Data = Any  # numbers, arrays or tensors, or a dict of them by label
Draw = TypeVar("Draw", bound=Callable[..., None])
Animate = TypeVar("Animate", bound=Callable[..., Iterator[None]])

FIGURES: dict[str, Callable[..., None]] = {}
_MOVING_DPI = 80


def figure(name: str, alt: str) -> Callable[[Draw], Draw]:
    """Register a function that draws one figure. `alt` says what the figure shows."""

    def register(draw: Draw) -> Draw:
        def show(*data: Data, **more: Data) -> None:
            draw(*data, **more)
            show_figure(alt)

        FIGURES[name] = show
        return draw

    return register


def animation(name: str, alt: str, milliseconds: float) -> Callable[[Animate], Animate]:
    """Register a generator that draws a figure, and yields whenever it holds the next image."""

    def register(animate: Animate) -> Animate:
        def show(*data: Data, **more: Data) -> None:
            images = [_snapshot() for _ in animate(*data, **more)]
            plt.close()
            show_animation(images, milliseconds, f"An animation. {alt}")

        FIGURES[name] = show
        return animate

    return register


def _snapshot() -> Image.Image:
    current: Any = plt.gcf()
    current.set_dpi(_MOVING_DPI)
    current.canvas.draw()
    current.set_layout_engine("none")  # so that the panels stay where the first image has them
    return Image.fromarray(np.asarray(current.canvas.buffer_rgba())).convert("RGB")
