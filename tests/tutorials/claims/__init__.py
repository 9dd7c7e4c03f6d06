"""What each lesson's text claims, as (words of the text, expression, lowest value, highest value).

An expression is evaluated in the lesson's kernel after its last cell. The words must be in the
lesson, so that the text and its test cannot drift apart.
"""

from . import (
    assignments,
    core,
    foundations,
    introduction,
    people,
    pixels,
    sac,
    self_play,
    tokens_and_models,
)

_PARTS = (
    introduction,
    foundations,
    core,
    sac,
    pixels,
    self_play,
    people,
    tokens_and_models,
    assignments,
)
CLAIMS = {number: claims for part in _PARTS for number, claims in part.CLAIMS.items()}
