"""`python -m batchers` runs the `batchers` command, even if that script is not on the PATH."""

import runpy

runpy.run_module("batchers.agents.cli", run_name="__main__")
