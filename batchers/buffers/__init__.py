"""Off-policy learning: n-step transitions, and replay buffers that store and sample them."""
