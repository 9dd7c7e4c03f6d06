"""Logs scalars to TensorBoard and `metrics.csv`, and images to TensorBoard. Reads runs back."""
