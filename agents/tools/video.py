"""`record_video`: a GIF of a run's checkpoint."""

from pathlib import Path
from typing import Any

from ..runs.checkpoints import write_atomically
from ..runs.folder import Folder
from ..runs.rendering import render_episodes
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
    """Record a GIF of a run's checkpoint to `out`, by default the run's `video.gif`.

    Returns the file and each episode's return. `trust` and `parts` are as for `load_agent`.
    """
    file = Path(folder, "video.gif") if out is None else Path(out)
    if file.suffix.lower() != ".gif":
        raise ValueError(f"out is {file}, but the video is a GIF. Give a name that ends in .gif.")
    if episodes < 1 or max_steps < 1:
        raise ValueError(
            f"episodes is {episodes} and max_steps {max_steps}. Give 1 or more of each."
        )
    agent, task = load_run(folder, checkpoint, trust, parts)
    result = render_episodes(policy_of(agent, task), task, episodes, seed, max_steps)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, lambda stream: stream.write(result.gif))
    return file, result.returns
