"""The lessons' diagrams. Their drawing code is here so that the notebooks show only RL."""

from collections.abc import Callable

import matplotlib.pyplot as plt

from . import core, foundations, sac_and_pixels, self_play_and_feedback

_DIAGRAMS: dict[str, Callable[[], None]] = {
    name: draw
    for part in (foundations, core, sac_and_pixels, self_play_and_feedback)
    for name, draw in part.DIAGRAMS.items()
}


def diagram(name: str) -> None:
    """Show one of the course's diagrams."""
    if name not in _DIAGRAMS:
        raise ValueError(f"There is no diagram {name!r}. Give one of {', '.join(_DIAGRAMS)}.")
    _DIAGRAMS[name]()
    plt.show()
