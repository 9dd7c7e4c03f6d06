"""A run's settings: the `Config`, its flags and presets, and the code that it can refer to."""
