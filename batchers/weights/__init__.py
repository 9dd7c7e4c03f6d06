"""What `update` carries from the caller's agent to the workers' copies, on both sides."""
