"""The containers that batches come in."""
