"""Makes the landing page's pictures: `python docs/pictures.py`, after `make envs`.

It trains three agents with their presets, which takes a few minutes, and records one episode of
each. `python -m benchmarks.page` draws the chart of whole runs from the stored timings.
"""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps, ImageSequence

from batchers.agents import ppo, record_video, sac

RUNS = {  # a caption, the algorithm, the environment, and its steps
    "PPO lands a spacecraft": (ppo, "LunarLander-v3", 1_000_000),
    "SAC swings a pendulum up": (sac, "Pendulum-v1", 20_000),
    "PPO finds the key and the door": (ppo, "MiniGrid-DoorKey-5x5-v0", 200_000),
}
WIDTH, HEIGHT, CAPTION, N_IMAGES, MILLISECONDS = 270, 180, 26, 60, 80


def clip(algorithm, env, steps):
    """The images of a newly trained agent's episode, and the episode's return."""
    with tempfile.TemporaryDirectory() as folder:
        algorithm.train(algorithm.Config.tuned(env, steps=steps, logdir=folder, eval_episodes=0))
        file, (total,) = record_video(folder, seed=1)  # the pendulum then starts at the bottom
        with Image.open(file) as video:
            return [image.convert("RGB") for image in ImageSequence.Iterator(video)], total


def main():
    sheets = [Image.new("RGB", (3 * WIDTH, HEIGHT + CAPTION), "white") for _ in range(N_IMAGES)]
    for column, (caption, (algorithm, env, steps)) in enumerate(RUNS.items()):
        images, total = clip(algorithm, env, steps)
        print(f"{env}: a return of {total:.4g}")
        for t, sheet in enumerate(sheets):
            image = images[min(t * len(images) // (N_IMAGES - 8), len(images) - 1)]  # then a pause
            sheet.paste(
                ImageOps.pad(image, (WIDTH - 8, HEIGHT), color="white"), (column * WIDTH + 4, 0)
            )
            centre = (column + 0.5) * WIDTH, HEIGHT + CAPTION / 2
            ImageDraw.Draw(sheet).text(centre, caption, "black", anchor="mm", font_size=15)
    first, *rest = (sheet.quantize(64) for sheet in sheets)
    out = Path(__file__).with_name("agents.gif")
    first.save(out, save_all=True, append_images=rest, duration=MILLISECONDS, loop=0)


if __name__ == "__main__":
    main()
