"""For each exercise: a right answer unlike the lesson's, and every mistake that its check names.

A wrong answer is paired with words that the check's message must contain.
"""

from . import (  # noqa: F401
    bugs,
    core,
    foundations,
    function_approximation,
    language_models,
    offline,
    people,
    pixels,
    planning,
    sac,
    self_play,
)
from .making import RIGHT, WRONG

__all__ = ["RIGHT", "WRONG"]
