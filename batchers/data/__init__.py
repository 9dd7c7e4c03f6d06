"""The containers for batches, and the schema that defines what their keys mean."""
