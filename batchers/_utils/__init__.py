"""General helpers that are not specific to reinforcement learning."""
