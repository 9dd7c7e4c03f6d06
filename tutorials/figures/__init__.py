"""The figures of the lessons' experiments. Their drawing code is here, so that a cell shows RL."""

from . import (  # noqa: F401 - importing a module registers its figures
    assignments,
    beyond_rewards,
    foundations,
    off_policy,
    policy_gradients,
)
from .registry import FIGURES, Data


def plot(name: str, *data: Data, **more: Data) -> None:
    """Draw a lesson's figure, such as `"04.two_roads"`, from the results of its experiment.

    To draw a figure of your own, use `panels` and Matplotlib.
    """
    if name not in FIGURES:
        raise ValueError(f"There is no figure {name!r}. Give one of {', '.join(sorted(FIGURES))}.")
    FIGURES[name](*data, **more)
