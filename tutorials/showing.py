"""Shows a figure or an animation in a notebook, as a small PNG with alt text."""

import io
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

_STILL_COLOURS, _MOVING_COLOURS = 128, 48  # a palette makes a stored picture several times smaller
_PAUSE = 1000  # milliseconds for which an animation rests on its last image


def show_figure(alt: str) -> None:
    """Show Matplotlib's current figure, and close it."""
    file = io.BytesIO()
    plt.savefig(file, format="png", bbox_inches="tight")
    plt.close()
    _show([Image.open(file).convert("RGB")], 0, alt, _STILL_COLOURS)


def show_animation(
    images: Sequence[Image.Image], milliseconds: float, alt: str, gif: Path | None = None
) -> None:
    """Show `images` in a loop, each for `milliseconds`. Also write them to the file `gif`."""
    _show(images, milliseconds, alt, _MOVING_COLOURS)
    if gif:
        images[0].save(gif, save_all=True, append_images=images[1:], duration=milliseconds, loop=0)


def _show(images: Sequence[Image.Image], milliseconds: float, alt: str, n_colours: int) -> None:
    """Every notebook viewer shows a PNG, animated or not, whereas not all show a GIF."""
    from IPython.display import display

    width, height = images[0].size
    sheet = Image.new("RGB", (width, height * len(images)))  # all images must share one palette
    for i, image in enumerate(images):
        sheet.paste(image, (0, i * height))
    sheet = sheet.quantize(n_colours, Image.Quantize.FASTOCTREE)
    first, *rest = (sheet.crop((0, y, width, y + height)) for y in range(0, sheet.height, height))
    file, durations = io.BytesIO(), [milliseconds] * len(rest) + [_PAUSE]
    first.save(
        file, "PNG", save_all=bool(rest), append_images=rest, duration=durations, optimize=True
    )
    metadata = {"image/png": {"alt": alt}}
    display({"image/png": file.getvalue()}, metadata=metadata, raw=True)  # type: ignore[no-untyped-call]
