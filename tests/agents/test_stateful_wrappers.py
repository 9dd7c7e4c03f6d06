"""With wrappers that have state, a killed and resumed run ends with an unbroken one's weights."""

import gymnasium as gym
import pytest

from batchers.agents import resume
from tests.agents.probes import train
from tests.agents.test_resume import assert_same_run, interrupt_at, saved
from tests.helpers import posix, script

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.filterwarnings("error:The batcher starts new"),
]


class Bonus(gym.Wrapper):
    """Pays more for an observation that this environment has seldom shown."""

    def __init__(self, env):
        super().__init__(env)
        self.counts = {}

    def step(self, action):
        frame, reward, *rest = self.env.step(action)
        cell = tuple(frame.round(1)[:2])
        self.counts[cell] = self.counts.get(cell, 0) + 1
        return frame, reward + self.counts[cell] ** -0.5, *rest

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


SETTINGS = {
    "steps": 400,
    "max_episode_steps": 25,
    "wrappers": [
        "gymnasium.wrappers:RecordEpisodeStatistics",
        ["gymnasium.wrappers:StickyAction", {"repeat_action_probability": 0.25}],
    ],
    "train_wrappers": [f"{__name__}:Bonus", "gymnasium.wrappers:NormalizeReward"],
}


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("reinforce", "CartPole-v1"), ("impala", "CartPole-v1"), ("sac", "Pendulum-v1")],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, algorithm, env):
    monkeypatch.setattr("batchers.agents.runs.monitoring._PROGRESS_EVERY", 0)
    folder = tmp_path / "stopped"
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, env, interrupt_at(150), logdir=folder, **SETTINGS)
    assert 150 <= saved(folder)["step"] < 400
    assert_same_run(resume(folder, trust=True), train(algorithm, env, **SETTINGS))


@posix
@pytest.mark.course
def test_a_killed_run_with_worker_processes_ends_as_an_unbroken_one(tmp_path):
    code = """
        import signal
        from batchers.agents.runs import monitoring
        from tests.agents.probes import train
        from tests.agents.test_resume import saved
        from tests.agents.test_stateful_wrappers import SETTINGS

        def kill(step, returns):
            if 0 < saved(Path("killed"))["step"] < step:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)

        monitoring._PROGRESS_EVERY = 0
        more = {"steps": 2000, "n_workers": 2, "eval_every": 100}
        train("ppo", "CartPole-v1", kill, logdir="killed", **SETTINGS | more)
        """
    with script(tmp_path, code) as process:
        assert process.wait(200) == -9, process.stderr.read()
    assert 0 < saved(tmp_path / "killed")["step"] < 2000
    more = {"steps": 2000, "n_workers": 2, "eval_every": 100}
    unbroken = train("ppo", "CartPole-v1", **SETTINGS | more)
    assert_same_run(resume(tmp_path / "killed", trust=True), unbroken)
