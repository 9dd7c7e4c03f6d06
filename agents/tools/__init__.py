"""Tools for a finished run: load, evaluate, predict, export, record, plot and compare."""
