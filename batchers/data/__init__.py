"""The containers that batches come in, and the schema that says what their keys mean."""
