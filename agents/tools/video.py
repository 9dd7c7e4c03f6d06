"""`record_video`: a GIF of a run's checkpoint."""

from pathlib import Path
from typing import Any

from ..runs.checkpoints import replace
from ..runs.folder import Folder
from ..runs.rendering import film
from .loading import Checkpoint, load_run, policy_of


def record_video(
    folder: Folder,
    out: Folder | None = None,
    episodes: int = 1,
    seed: int = 0,
    checkpoint: Checkpoint = "last",
    max_steps: int = 1000,
    *,
    trust: bool = False,
    **parts: Any,
) -> tuple[Path, list[float]]:
    """Film a run's checkpoint into `out`, by default its `video.gif`. Also gives the returns.

    `trust` and `parts` are as for `load_agent`.
    """
    file = Path(folder, "video.gif") if out is None else Path(out)
    if file.suffix.lower() != ".gif":
        raise ValueError(f"out is {file}, but the video is a GIF. Give a name that ends in .gif.")
    if episodes < 1 or max_steps < 1:
        raise ValueError(
            f"episodes is {episodes} and max_steps {max_steps}. Give 1 or more of each."
        )
    agent, task = load_run(folder, checkpoint, trust, parts)
    result = film(policy_of(agent, task), task, episodes, seed, max_steps)
    file.parent.mkdir(parents=True, exist_ok=True)
    replace(file, lambda stream: stream.write(result.gif))
    return file, result.returns
