"""The `Agent` class, `replay`, and the random streams that an agent samples from."""
