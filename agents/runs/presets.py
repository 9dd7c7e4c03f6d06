"""Settings tuned for one environment, by algorithm. A run records them in its `config.json`."""

from typing import Any

_WIDE = {"n_envs": 64, "n_epochs": 4, "batch_size": 1024}  # for long runs of cheap steps
_SMALL = {"hidden_size": 64, "learning_rate": 1e-3}  # for a CPU

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "Acrobot-v1": _WIDE,
        "Hopper-v5": {"n_envs": 8, "n_timesteps": 256},
        "LunarLander-v3": _WIDE
        | {"batch_size": 512, "gamma": 0.999, "gae_lambda": 0.98}
        | {"ent_coef": 0.01, "learning_rate": 2e-3},
        "Pendulum-v1": {"gamma": 0.9, "learning_rate": 2e-3},
        "Taxi-v4": _WIDE
        | {"action_mask": True, "n_timesteps": 64, "ent_coef": 0.01, "learning_rate": 3e-3},
        "batchers/CartPoleNoVelocity-v0": _WIDE
        | {"n_timesteps": 16, "batch_size": 512, "learning_rate": 2e-3, "anneal": "both"},
    },
    "dqn": {
        "Acrobot-v1": {"normalize_observation": False, "exploration_fraction": 0.1}
        | {"target_update_interval": 250, "buffer_size": 50_000},
    },
    "dpo": {
        "Hopper-v5": _SMALL | {"updates_per_step": 0.25, "n_actions": 4},
        "Pendulum-v1": _SMALL | {"updates_per_step": 0.125, "n_actions": 8, "gamma": 0.95},
    },
    "ddpg": {
        "Pendulum-v1": {"gamma": 0.98, "updates_per_step": 0.5, "hidden_size": 128},
    },
}
