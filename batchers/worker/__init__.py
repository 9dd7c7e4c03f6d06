"""The code that runs inside a worker, on any back end. The step loop is in `rollout.py`."""
