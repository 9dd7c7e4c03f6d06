"""How `update` makes the workers' copies of an agent match the caller's, on both sides."""
