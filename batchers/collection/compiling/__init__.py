"""`compile=True`, on the caller's side: from an agent to a graph that is known to act alike."""
