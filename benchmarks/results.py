"""The file of raw turns, with the machine that they were taken on."""

import json
import os
import platform
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil

FILE = Path(__file__).with_name("speed.json")
PACKAGES = (
    *("torch", "onnxruntime", "numpy", "gymnasium", "ale-py", "mujoco"),
    *("envpool", "stable-baselines3", "torchrl"),
)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = [*PACKAGES, *["sbx-rl", "jax"] * bool(find_spec("sbx"))]
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": os.cpu_count(),
        "gigabytes": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "versions": {"Python": platform.python_version()} | {p: version(p) for p in packages},
    }


def load():
    return json.loads(FILE.read_text("utf-8"))


def store(measured):
    """Add workloads to the file. Those from another machine, or other versions, are dropped."""
    here = machine()
    kept = load()["workloads"] if FILE.exists() and load()["machine"] == here else {}
    text = json.dumps({"machine": here, "workloads": kept | measured}, indent=1)
    one_turn_a_line = re.sub(r"\{[^{}]*\}", lambda m: json.dumps(json.loads(m[0])), text)
    FILE.write_text(one_turn_a_line + "\n", "utf-8")
