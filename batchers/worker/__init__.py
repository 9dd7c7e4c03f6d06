"""What runs in a worker, on any back end. `rollout.py` has the loop that plays the steps."""
