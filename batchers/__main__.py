"""`python -m batchers` is the `batchers` command, for when its folder is not on the PATH."""

import runpy

runpy.run_module("batchers.agents.cli", run_name="__main__")
