"""Tuned hyperparameters per algorithm and environment. A run's `config.json` records them."""

from collections.abc import Mapping
from typing import Any

from .families import FAMILIES, family_of

# The settings of the ready-made networks. A user's own agent replaces all of them.
NETWORK_SETTINGS = (
    *("encoder", "image_layout", "normalize_observation", "critic_keys", "share_encoder"),
    *("hidden_size", "net_arch", "cell", "log_std_init"),
)
_MANY_ENVS = {"n_envs": 64, "n_epochs": 4, "batch_size": 1024}  # for long runs of cheap steps
_PARTICLES = _MANY_ENVS | {"n_timesteps": 25, "batch_size": 1200, "gamma": 0.9}  # MPE's games
_PARTICLES |= {"ent_coef": 0.01, "learning_rate": 2e-3}
_SMALL_NETWORK = {"hidden_size": 64, "learning_rate": 1e-3}  # for a CPU
_PENDULUM = {"gamma": 0.98, "updates_per_step": 0.5, "hidden_size": 128}
_SMALL_DATA = {"steps": 20_000, "eval_every": 2_000, "learning_rate": 1e-3}  # some 100,000 steps
_OFFLINE = dict.fromkeys(["Hopper-v5", "LunarLander-v3", "Pendulum-v1"], _SMALL_DATA)
_ATARI = {"clip_reward": True, "eval_every": 250_000, "eval_episodes": 8}  # for every algorithm

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        # Schulman et al. (2017), with a shared network for the policy and the critic.
        "Atari": {"n_envs": 8, "n_epochs": 4, "learning_rate": 2.5e-4, "clip_range": 0.1}
        | {"ent_coef": 0.01, "normalize_reward": False, "share_encoder": True, "net_arch": [512]},
        "MinAtar": _MANY_ENVS
        | {"image_layout": "flat", "hidden_size": 128, "learning_rate": 5e-3, "ent_coef": 0.01},
        "MiniGrid": {"n_timesteps": 64, "n_epochs": 4, "ent_coef": 0.01}
        | {"share_encoder": True, "net_arch": [64]},
        "HalfCheetah-v5": {"gamma": 0.98, "gae_lambda": 0.92, "log_std_init": -1.0}
        | {"learning_rate": 5e-4},
        "Acrobot-v1": _MANY_ENVS,
        "Hopper-v5": {"n_envs": 8, "n_timesteps": 256},
        "LunarLander-v3": _MANY_ENVS
        | {"batch_size": 512, "gamma": 0.999, "gae_lambda": 0.98}
        | {"ent_coef": 0.01, "learning_rate": 2e-3},
        "Pendulum-v1": {"gamma": 0.9, "learning_rate": 2e-3},
        "Taxi-v4": _MANY_ENVS
        | {"action_mask": True, "n_timesteps": 64, "ent_coef": 0.01, "learning_rate": 3e-3},
        "batchers/CartPoleNoVelocity-v0": _MANY_ENVS
        | {"n_timesteps": 16, "batch_size": 512, "learning_rate": 2e-3, "anneal": "both"},
        "mpe2.simple_spread_v4:parallel_env": _PARTICLES,
        "mpe2.simple_adversary_v3:parallel_env": _PARTICLES,
        "mpe2.simple_speaker_listener_v4:parallel_env": _PARTICLES
        | {"n_envs": 32, "batch_size": 400, "ent_coef": 0.0, "learning_rate": 5e-3}
        | {"critic_keys": ["state"]},
        # Each answer is rewarded at once, so later rewards would only be noise.
        "popgym-RepeatPreviousEasy-v0": _MANY_ENVS
        | {"n_timesteps": 16, "batch_size": 512, "gamma": 0.5}
        | {"ent_coef": 0.01, "learning_rate": 3e-3},
    },
    "dqn": {
        "Acrobot-v1": {"normalize_observation": False, "exploration_fraction": 0.1}
        | {"target_update_interval": 250, "buffer_size": 50_000},
        "batchers/CartPoleNoVelocity-v0": {"n_envs": 16, "n_timesteps": 8, "n_steps": 5}
        | {"batch_size": 256, "updates_per_step": 1 / 32, "target_update_interval": 1000}
        | {"hidden_size": 64, "learning_rate": 2e-3},
    },
    "dpo": {
        "Hopper-v5": _SMALL_NETWORK | {"updates_per_step": 0.25, "n_actions": 4},
        "Pendulum-v1": _SMALL_NETWORK | {"updates_per_step": 0.125, "n_actions": 8, "gamma": 0.95},
    },
    "bc": _OFFLINE,
    "iql": _OFFLINE,
    "ddpg": {"Pendulum-v1": _PENDULUM},
    "td3": {"Pendulum-v1": _PENDULUM},
    "sac": {
        "Pendulum-v1": _PENDULUM | {"n_steps": 3, "batch_size": 128},
        "FetchReach-v4": _SMALL_NETWORK | {"gamma": 0.95, "initial_temperature": 0.1},
        "HalfCheetah-v5": {"gamma": 0.98, "batch_size": 128, "learning_starts": 5000}
        | {"initial_temperature": 0.2},
    },
}


def preset_for(algorithm: str, env: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the preset for `env`, without those that the user has `given`."""
    tuned, family = PRESETS.get(algorithm, {}), family_of(env)
    names = env, env.rpartition(":")[2], family  # an id may have a module prefix
    preset = dict(next((tuned[name] for name in names if name in tuned), {}))
    if family == "Atari":
        preset |= _ATARI
    # The preprocessing settings depend on each other, so the user's wrappers replace all of them.
    if family and "wrappers" not in given and not given.get("vector"):
        preset |= FAMILIES[family].preprocessing
    overridden = set(given)
    if given.get("agent"):
        overridden.update(NETWORK_SETTINGS)
    if given.get("critic_keys"):
        overridden.add("share_encoder")
    if given.get("hindsight"):
        overridden.add("n_steps")
    if "hidden_size" in given:
        overridden.add("net_arch")
    keywords = preset.get("env_kwargs")
    preset = {key: value for key, value in preset.items() if key not in overridden}
    if keywords and isinstance(given.get("env_kwargs"), Mapping):
        preset["env_kwargs"] = keywords | given["env_kwargs"]
    return preset
