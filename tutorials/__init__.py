"""The course: its notebooks, their exercise checks, and helpers that draw and show progress."""

from .animation import watch
from .checks import EXERCISES, CheckFailed, check
from .curves import LearningCurve
from .diagrams import diagram
from .figures import plot
from .grids import plot_grid
from .plots import panels, plot_curves, plot_rows

__all__ = [
    "EXERCISES",
    "CheckFailed",
    "LearningCurve",
    "check",
    "diagram",
    "panels",
    "plot",
    "plot_curves",
    "plot_grid",
    "plot_rows",
    "watch",
]
