"""The example that fine-tunes a language model, on tiny random models and on a real one."""

import importlib

import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, TemporalDictTensor, replay
from tests.helpers import ROOT, close

pytest.importorskip("transformers")
pytestmark = pytest.mark.course  # importing transformers takes seconds

PROMPTS = ["a", "b c d e f", "c a", "a b c", "f"]
MAX_LENGTH = 20


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("grpo")


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<end>", *"abcdef", "good"]
    plain = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>")


def tiny(kind, **settings):
    """Its vocabulary is larger than the tokenizer's, and its weights are large enough to matter."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 10}
    sizes |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if kind != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 32}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings))


def parts(example, tokenizer, model):
    def make_env():
        return example.Completion(tokenizer, lambda _, text: text.count("a"), MAX_LENGTH, 6)

    return example.LanguageModel(model, len(tokenizer), MAX_LENGTH), make_env


@pytest.mark.parametrize(("kind", "n_workers"), [("gpt2", 0), ("llama", 2), ("qwen2", 0)])
def test_play_replay_and_the_model_itself_agree(example, tokenizer, kind, n_workers):
    """With fewer environments than prompts, episodes start while others are running."""
    agent, make_env = parts(example, tokenizer, model := tiny(kind))
    with EpisodeBatcher(agent, make_env, n_envs=4, n_workers=n_workers, seed=0) as batcher:
        batch = batcher.collect(15, env_info={"prompt": PROMPTS * 3})
    assert len(batch.lengths.unique()) > 2 and "agent_state/cache" not in batch.info
    close(example.log_probs(agent, batch)[batch.mask()], batch["log_prob"][batch.mask()], 1e-4)
    for row, (prompt, n) in enumerate(zip(PROMPTS * 3, batch.lengths, strict=True)):
        actions = batch["action"][row, :n]
        text = torch.cat([torch.tensor(tokenizer.encode(prompt)), actions[:-1]])
        expected = model(text[None]).logits[0, -n:, :8].log_softmax(-1)[range(n), actions]
        close(batch["log_prob"][row, :n], expected, 1e-4)
        assert batch["_reward"][row].sum() == (actions == 1).sum()


def test_segments_that_begin_in_the_middle_of_a_text(example, tokenizer):
    agent, make_env = parts(example, tokenizer, tiny("gpt2"))
    with SegmentBatcher(agent, make_env, n_envs=5, n_timesteps=4, n_workers=0) as batcher:
        batch = [batcher.collect(env_info={"prompt": PROMPTS}) for _ in range(2)][1]
    close(replay(agent, batch)["features"], batch["features"], 1e-4)


def test_the_loss_by_hand(example):
    """Returns of 1 and 0 give advantages of ±1/√2. The ratios are 1, 1.5 (clipped) and 0.9."""
    old = torch.tensor([[0.5, 0.2], [0.5, 1.0]]).log()
    new = torch.tensor([[0.5, 0.3], [0.45, torch.nan]]).log()
    reference = torch.tensor([[0.5, 0.6], [0.45, 1.0]]).log()
    steps = {"log_prob": old, "_reward": torch.tensor([[0.0, 1.0], [0.0, 0.0]])}
    batch = TemporalDictTensor(steps, torch.tensor([2, 1]))
    loss, kl = example.grpo_loss(new, reference, batch, ["same", "same"], kl_coef=0.1)
    close(kl, torch.tensor(0.306853 / 3))  # 2 - log 2 - 1
    close(loss, torch.tensor(-(1 + 1.2 - 0.9) * 0.707107 / 3 + 0.0306853 / 3))


def test_what_does_not_fit_is_refused(example, tokenizer):
    with pytest.raises(ValueError, match="need 20 tokens, but the model's context has 8"):
        parts(example, tokenizer, tiny("gpt2", max_position_embeddings=8))
    with pytest.raises(ValueError, match="rescales its logits"):
        parts(example, tokenizer, tiny("granite", logits_scaling=4.0))
    _, make_env = parts(example, tokenizer, tiny("gpt2"))
    with pytest.raises(ValueError, match=r"has 15 tokens\. Give one of 1 to 14"):
        make_env().reset(options={"prompt": "a " * 15})


def test_a_local_model_learns_and_is_saved(example, tokenizer, tmp_path, capsys):
    for part in (tiny("gpt2", initializer_range=0.02), tokenizer):
        part.save_pretrained(tmp_path / "tiny")
    arguments = str(tmp_path / "tiny"), tmp_path / "out"
    example.main(*arguments, updates=20, max_new_tokens=3, learning_rate=1e-3)
    before, _, after = capsys.readouterr().out.split()[-3:]
    assert float(before) < 0.15 and float(after) > 0.25  # the most is 1/3, for the word "good"
    example.main(str(tmp_path / "out"), tmp_path / "again", updates=0, max_new_tokens=3)
    assert capsys.readouterr().out.split()[-3] == after
    with pytest.raises(SystemExit, match="exists already"):
        example.main(*arguments)


def test_play_and_replay_agree_on_a_pretrained_model(example):
    name = "distilbert/distilgpt2"
    tokenizer = example.AutoTokenizer.from_pretrained(name)
    agent = example.LanguageModel(example.AutoModelForCausalLM.from_pretrained(name), 50257, 20)

    def make_env():
        return example.Completion(tokenizer, example.reward, 20, 8)

    with EpisodeBatcher(agent, make_env, n_envs=4, n_workers=0, seed=0) as batcher:
        batch = batcher.collect(6, env_info={"prompt": example.TRAINING[::7]})
    log_prob, mask = example.log_probs(agent, batch), batch.mask()
    assert (log_prob - batch["log_prob"])[mask].abs().max() < 1e-4
    assert log_prob[mask].mean() > -7  # a uniform policy has -10.8
