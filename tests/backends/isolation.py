"""Checks that this process is isolated enough to start Ray, as it is under `loopback.sh`."""

import os
import socket
from pathlib import Path

SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def isolation_problems():
    """The reasons not to start Ray here."""
    found = [f"{key} is not {v}" for key, v in SETTINGS.items() if os.environ.get(key) != v]
    found += [f"there is an interface {name}" for _, name in socket.if_nameindex() if name != "lo"]
    if "RAY_ADDRESS" in os.environ:
        found.append("RAY_ADDRESS is set")
    if "RAY_TMPDIR" not in os.environ:
        found.append("RAY_TMPDIR is not set")
    config = Path.home() / "ray_bootstrap_config.yaml"
    if not config.exists() or config.read_text().strip() != "{}":
        found.append(f"{config} does not hold {{}}")
    return found
