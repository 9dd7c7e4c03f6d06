"""Fine-tune a pretrained language model with GRPO (Shao et al., 2024), to write words of praise.

The model completes each prompt several times. Completions whose reward is above their group's mean
become more likely, and a KL penalty keeps the model near the pretrained one.
"""

import copy
import itertools
import re
from pathlib import Path

import torch
import tyro
from language_model import Completion, LanguageModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchers import EpisodeBatcher, Logger, replay
from batchers.losses import clipped_policy_loss, kl_penalty
from batchers.returns import group_advantages

OPENINGS = [
    "I think the {} was",
    "The {} is",
    "My friend told me that the new {} was",
    "What a {}. It was",
]
TOPICS = ["movie", "book", "game", "concert", "show", "trip", "dinner", "album", "party", "class"]
NEW_OPENINGS, NEW_TOPICS = (
    ["Last night's {} felt", "To be honest, that {} was"],
    ["play", "hotel", "match", "lecture"],
)
TRAINING = [opening.format(topic) for opening, topic in itertools.product(OPENINGS, TOPICS)]
HELD_OUT = [opening.format(topic) for opening, topic in itertools.product(NEW_OPENINGS, NEW_TOPICS)]
PRAISE = re.compile(
    r"\b(?:good|great|best|fun|nice|amazing|awesome|beautiful|brilliant|cool|excellent|exciting"
    r"|fantastic|happy|incredible|interesting|love|loved|lovely|perfect|special|wonderful)\b"
)


def reward(prompt, completion):
    """From 0 to 1: the number of different words of praise, up to three."""
    return min(len(set(PRAISE.findall(completion.lower()))), 3) / 3


def log_probs(agent, batch):
    """log π(token), `[B, T]`, from one pass over the batch."""
    return agent.policy(replay(agent, batch)["features"]).log_prob(batch["action"])


def grpo_loss(log_prob, reference_log_prob, batch, prompts, kl_coef):
    """The loss, averaged over all tokens, and the KL penalty in it."""
    mask = batch.mask()
    advantage = group_advantages(batch["_reward"].sum(1), prompts)[:, None].expand_as(mask)
    kl = kl_penalty(log_prob, reference_log_prob, mask)
    return clipped_policy_loss(log_prob, batch["log_prob"], advantage, mask) + kl_coef * kl, kl


@torch.no_grad()
def evaluate(batcher, reference, tokenizer):
    """Print samples. Returns the mean reward and the KL per token on the held-out prompts."""
    prompts = HELD_OUT * 8
    batch = batcher.collect(len(prompts), env_info={"prompt": prompts}, seeds=range(len(prompts)))
    for prompt, tokens, length in zip(HELD_OUT, batch["action"], batch.lengths, strict=False):
        print(f"    {prompt}|{tokenizer.decode(tokens[:length], skip_special_tokens=True)!r}")
    kl = (batch["log_prob"] - log_probs(reference, batch))[batch.mask()].mean()
    return batch["_reward"].sum(1).mean(), kl


def main(
    model: str = "distilbert/distilgpt2",
    out: Path = Path("runs/grpo"),
    updates: int = 30,
    n_prompts: int = 4,
    group_size: int = 8,
    max_new_tokens: int = 16,
    learning_rate: float = 5e-5,
    kl_coef: float = 0.05,
    seed: int = 0,
) -> None:
    """Fine-tune a causal model, given by name or as a folder, and save it in the folder `out`."""
    if out.exists():
        raise SystemExit(f"{out} exists already. Give another folder with --out.")
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network.get_input_embeddings().requires_grad_(False)  # half of a small model's weights
    max_length = max(len(tokenizer.encode(text)) for text in TRAINING + HELD_OUT) + max_new_tokens
    agent = LanguageModel(network, len(tokenizer), max_length)
    reference = copy.deepcopy(agent).requires_grad_(False)
    optimizer = torch.optim.Adam(agent.parameters(), learning_rate, fused=True)

    def make_env():
        return Completion(tokenizer, reward, max_length, max_new_tokens)

    # The model's matrix products use every core, so there are no worker processes.
    sizes = {"n_envs": n_prompts * group_size, "n_workers": 0}
    with EpisodeBatcher(agent, make_env, seed=seed, **sizes) as batcher, Logger(out) as logger:
        print("update 0")
        before, _ = evaluate(batcher, reference, tokenizer)
        for update in range(1, updates + 1):
            chosen = torch.randperm(len(TRAINING))[:n_prompts].repeat_interleave(group_size)
            prompts = [TRAINING[i] for i in chosen]
            batch = batcher.collect(len(prompts), env_info={"prompt": prompts})
            with torch.no_grad():
                reference_log_prob = log_probs(reference, batch)
            log_prob = log_probs(agent, batch)
            loss, kl = grpo_loss(log_prob, reference_log_prob, batch, prompts, kl_coef)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()
            batcher.update(agent.state_dict())
            mean = batch["_reward"].sum(1).mean()
            logger.add_scalar("train/reward", mean, update)
            logger.add_scalar("train/kl_penalty", kl.detach(), update)
            print(f"update {update}: reward {mean:.2f}, KL penalty {kl:.2f}", flush=True)
        after, kl = evaluate(batcher, reference, tokenizer)
    network.save_pretrained(out)
    tokenizer.save_pretrained(out)
    print(f"held-out KL per token: {kl:.2f}")
    print(f"held-out reward: {before:.2f} -> {after:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
