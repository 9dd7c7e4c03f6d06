"""A causal language model as an agent, and writing a text as an environment. See grpo.py."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from transformers import DynamicCache

from batchers import Agent
from batchers.distributions import Categorical

CONTEXT_LIMITS = "max_position_embeddings", "sliding_window"


class Completion(gym.Env):
    """Continue `options["prompt"]`, one token per step. Only the last step has a reward.

    The observation is the text so far: `tokens`, padded on the right, and its `length`.
    """

    def __init__(self, tokenizer, reward, max_length, max_new_tokens):
        self.tokenizer, self.reward = tokenizer, reward
        self.max_length, self.max_new_tokens = max_length, max_new_tokens
        self.action_space = spaces.Discrete(len(tokenizer))
        self.observation_space = spaces.Dict(
            tokens=spaces.Box(0, len(tokenizer) - 1, (max_length,), np.int64),
            length=spaces.Discrete(max_length + 1),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prompt, self.completion = options["prompt"], []
        self.prompt_tokens = self.tokenizer.encode(self.prompt)
        if not 0 < len(self.prompt_tokens) <= self.max_length - self.max_new_tokens:
            raise ValueError(
                f"The prompt {self.prompt[:60]!r} has {len(self.prompt_tokens)} tokens. Give one "
                f"of 1 to {self.max_length - self.max_new_tokens} tokens, or raise max_length."
            )
        return self.observe(), {}

    def step(self, action):
        self.completion.append(int(action))
        # The limit on tokens is part of the task, so reaching it is a termination.
        done = action == self.tokenizer.eos_token_id or len(self.completion) == self.max_new_tokens
        reward = 0.0
        if done:
            text = self.tokenizer.decode(self.completion, skip_special_tokens=True)
            reward = self.reward(self.prompt, text)
        return self.observe(), reward, done, False, {}

    def observe(self):
        tokens = self.prompt_tokens + self.completion
        return {"tokens": np.pad(tokens, (0, self.max_length - len(tokens))), "length": len(tokens)}


class StateCache(DynamicCache):
    """Lets a model write to a KV cache of a fixed size, at `positions` `[n, new tokens]`."""

    def __init__(self, cache, positions):
        super().__init__()
        self.cache, self.positions = cache, positions

    def update(self, keys, values, layer_idx, *args, **kwargs):
        rows = torch.arange(len(keys), device=keys.device)[:, None]
        layer = self.cache[:, layer_idx, :, :, : self.positions.max() + 1]
        layer[rows, 0, :, self.positions] = keys.transpose(1, 2)
        layer[rows, 1, :, self.positions] = values.transpose(1, 2)
        return layer[:, 0], layer[:, 1]


class LanguageModel(Agent):
    """Samples the next token. Its state is the KV cache, `[n, layers, 2, heads, max_length, size]`.

    It outputs its last hidden state, `features`, and not the logits, which are far larger.
    """

    def __init__(self, model, n_tokens, max_length):
        super().__init__()
        config = model.config
        limits = (getattr(config, name, None) for name in CONTEXT_LIMITS)
        if max_length > (context := min(filter(None, limits), default=max_length)):
            raise ValueError(
                f"The longest prompt and its completion need {max_length} tokens, but the model's "
                f"context has {context}. Shorten that prompt, or ask for fewer new tokens."
            )
        # Eval mode turns dropout off, so that a probability ratio compares like with like.
        self.body, self.head = model.eval().base_model, model.get_output_embeddings()
        self.n_tokens, probe = n_tokens, torch.arange(2, device=model.device)[None]
        with torch.no_grad():
            out, logits = self.body(probe, use_cache=True), model(probe).logits
            if not torch.allclose(self.head(out.last_hidden_state), logits, atol=1e-4):
                raise ValueError(f"{config.model_type} rescales its logits. Do so in `policy`.")
        layers = out.cache.layers
        _, n_heads, _, size = layers[0].keys.shape
        self.cache_shape = len(layers), 2, n_heads, max_length, size

    def policy(self, features):
        # A model's vocabulary may be padded with tokens that its tokenizer lacks.
        return Categorical(logits=self.head(features)[..., : self.n_tokens])

    def initial_state(self, agent_info, n):
        return {"cache": self.head.weight.new_zeros(()).expand(n, *self.cache_shape)}

    def forward(self, state, observation, agent_info):
        tokens, last = observation["frame/tokens"], observation["frame/length"] - 1
        every = torch.arange(last.max() + 1, device=last.device)
        # A new episode has its whole prompt to read. Otherwise only the latest token is new.
        is_new = observation["episode_start"].any()
        positions = every.expand(len(last), -1) if is_new else last[:, None]
        # A token attends to the positions up to its own, and so never to the padding.
        hidden_from = every > positions[:, None, :, None]
        hidden = self.body(
            tokens.gather(1, positions),
            position_ids=positions,
            attention_mask=torch.where(hidden_from, -torch.inf, 0.0),
            cache=StateCache(state["cache"], positions),
        ).last_hidden_state
        features = hidden[torch.arange(len(last)), last - positions[:, 0]]
        policy = self.policy(features)
        action = policy.sample()
        return {"action": action, "log_prob": policy.log_prob(action), "features": features}, state

    def forward_sequence(self, state, observation, agent_info):
        """One pass over each row's longest text gives the features of all its steps."""
        last = observation["frame/length"] - 1
        rows = torch.arange(len(last))
        tokens = observation["frame/tokens"][rows, last.argmax(1), : last.max() + 1]
        hidden = self.body(tokens, use_cache=False).last_hidden_state
        return {"features": hidden[rows[:, None], last]}
