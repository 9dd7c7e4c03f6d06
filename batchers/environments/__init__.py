"""Simulators: Gymnasium environments behind one batched interface, with values as arrays."""
