"""The lessons' diagrams. Their drawing code is here so that the notebooks show only RL."""

from ..showing import show_figure
from . import (  # noqa: F401 - importing a module registers its diagrams
    core,
    foundations,
    maps,
    sac_and_pixels,
    self_play_and_feedback,
    tokens_and_models,
)
from .drawing import DIAGRAMS


def diagram(name: str) -> None:
    """Show one of the course's diagrams."""
    if name not in DIAGRAMS:
        raise ValueError(f"There is no diagram {name!r}. Give one of {', '.join(DIAGRAMS)}.")
    draw, alt = DIAGRAMS[name]
    draw()
    show_figure(alt)
