"""The figures of docs/language-models.md: `python -m benchmarks.language speed`, and so on."""

import contextlib
import functools
import os
import resource
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report their use
sys.path.append(str(Path(__file__).parent.parent / "examples"))

import grpo
import torch
import tyro
from matplotlib.figure import Figure

from batchers import EpisodeBatcher, read_runs
from batchers.returns import group_advantages

from .timing import race, rates, ratio, spread

MODEL = "distilbert/distilgpt2"
PROMPTS = [prompt for prompt in grpo.TRAINING[::10] for _ in range(8)]


def load():
    tokenizer = grpo.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, grpo.AutoModelForCausalLM.from_pretrained(MODEL)


def batcher_for(tokenizer, model, n_tokens, max_length):
    agent = grpo.LanguageModel(model, len(tokenizer), max_length)
    env = functools.partial(grpo.Completion, tokenizer, grpo.reward, max_length, n_tokens)
    return agent, EpisodeBatcher(agent, env, n_envs=len(PROMPTS), n_workers=0, seed=0)


def speed(n_tokens: int = 16, rounds: int = 7) -> None:
    """Sampled tokens per second, beside `generate` on the same prompts."""
    tokenizer, model = load()

    @contextlib.contextmanager
    def ours():
        with batcher_for(tokenizer, model, n_tokens, n_tokens + 10)[1] as batcher:
            collect = functools.partial(batcher.collect, len(PROMPTS), None, {"prompt": PROMPTS})
            yield lambda k: sum(collect().lengths.sum().item() for _ in range(k))

    def generate():
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        sampling = {"do_sample": True, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
        with torch.inference_mode():
            texts = model.generate(**inputs, max_new_tokens=n_tokens, **sampling)
        is_end = texts[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return (~is_end).sum().item() + is_end.any(1).sum().item()

    theirs = contextlib.nullcontext(lambda k: sum(generate() for _ in range(k)))
    turns = race({"ours": ours, "generate": lambda: theirs}, rounds)
    for name, own in turns.items():
        print(f"{name}: {spread(rates(own)).median:.0f} tokens per second")
    print(ratio(rates(turns["ours"]), rates(turns["generate"])))


def memory(n_tokens: int) -> None:
    """The process's peak memory after completions of up to 128 tokens, with a cache of one size."""
    agent, batcher = batcher_for(*load(), n_tokens, max_length=138)
    with batcher:
        batch = batcher.collect(len(PROMPTS), env_info={"prompt": PROMPTS})
    cache = agent.initial_state({}, len(PROMPTS))["cache"].nbytes
    stored = sum(tensor.nbytes for tensor in [*batch.values(), *batch.info.values()])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"cache {cache / 1e6:.0f} MB, batch {stored / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB")


def trl() -> None:
    """The example's loss and gradient beside those of TRL, which must be installed."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer.utils import nanstd

    # The prompts have one length, since TRL's padding on the left would shift GPT-2's positions.
    (tokenizer, model), texts = load(), [text for text in grpo.TRAINING[:4] for _ in range(8)]
    agent, batcher = batcher_for(tokenizer, model, 8, max_length=18)
    with batcher:
        batch = batcher.collect(len(texts), env_info={"prompt": texts})
    # Noise makes the clipping and the KL penalty matter.
    torch.manual_seed(0)
    old, reference = (batch["log_prob"] + 0.3 * torch.randn(batch.mask().shape) for _ in range(2))
    batch |= {"log_prob": old, "_reward": torch.rand(old.shape) * batch.mask()}
    ours, _ = grpo.grpo_loss(grpo.log_probs(agent, batch), reference, batch, texts, 0.05)

    returns = batch["_reward"].sum(1).view(-1, 8)
    advantages = (returns - returns.mean(1, True)) / (nanstd(returns, 1, True) + 1e-4)
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    inputs = {
        "prompt_ids": prompts["input_ids"],
        "prompt_mask": prompts["attention_mask"],
        "completion_ids": batch["action"],
        "completion_mask": batch.mask().long(),
        "advantages": advantages.flatten(),
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "num_items_in_batch": batch.lengths.sum(),
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = {"beta": 0.05, "use_bias_correction_kl": False, "report_to": "none"}
        config = GRPOConfig(folder, use_cpu=True, bf16=False, **settings)
        data = Dataset.from_dict({"prompt": texts})
        trainer = GRPOTrainer(model, grpo.reward, config, data, processing_class=tokenizer)
        theirs = trainer.compute_loss(model.eval(), inputs)
    weight = agent.body.h[0].mlp.c_fc.weight
    (own,), (other,) = torch.autograd.grad(ours, weight), torch.autograd.grad(theirs, weight)
    difference = group_advantages(returns.flatten(), texts) - advantages.flatten()
    print(f"loss: {ours:.6f}, and TRL's {theirs:.6f}")
    print(f"largest difference of the advantages: {difference.abs().max():.0e}")
    print(f"relative difference of a gradient: {(own - other).norm() / other.norm():.0e}")


def chart(runs: Path, out: Path = Path("docs/language-models.png")) -> None:
    """Draw the runs of examples/grpo.py that lie under the folder `runs`."""
    figure, rows = Figure(figsize=(9, 3), dpi=100, layout="constrained"), read_runs(runs)
    titles = {"train/reward": "Reward on training prompts", "train/kl_penalty": "KL per token"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for run, curve in rows[rows["name"] == name].groupby("run"):
            axes.plot(curve["step"], curve["value"], label=Path(run).name)
        axes.set(title=title, xlabel="updates", xlim=(0, None), ylim=(0, None))
        axes.legend(frameon=False)
        axes.grid(alpha=0.3)
    figure.savefig(out)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (speed, memory, trl, chart)})
