"""Gymnasium environments, and their values as arrays."""
