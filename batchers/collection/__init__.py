"""The way from `execute` to `env.step` and back: batcher, dispatcher, worker, rollout, slot."""
