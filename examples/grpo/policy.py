"""The model, the task and GRPO itself. Nothing here knows about sparsesync."""

import random
from dataclasses import dataclass

import torch
import transformers

GROUP_SIZE = 8
NEW_TOKENS = 12
CLIP = 0.2


class ByteTokenizer:
    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode("latin-1")


Tokenizer = transformers.PreTrainedTokenizerBase | ByteTokenizer


def load_config(name: str | None) -> transformers.PretrainedConfig:
    if name:
        return transformers.AutoConfig.from_pretrained(name)
    return transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
    )


def load_trainer_model(name: str | None) -> torch.nn.Module:
    auto = transformers.AutoModelForCausalLM
    if name:
        return auto.from_pretrained(name, dtype=torch.float32).eval()
    return auto.from_config(load_config(None), dtype=torch.float32).eval()


def load_tokenizer(name: str | None) -> Tokenizer:
    return transformers.AutoTokenizer.from_pretrained(name) if name else ByteTokenizer()


@dataclass
class Question:
    prompt: list[int]
    answer: int


@dataclass
class Group:
    """Several completions of one prompt."""

    question: Question
    completions: list[list[int]]
    log_probs: list[list[float]]


def draw_question(tokenizer: Tokenizer, rng: random.Random) -> Question:
    a, b = rng.randrange(50), rng.randrange(50)
    return Question(tokenizer.encode(f"Q: What is {a} + {b}?\nA:"), a + b)


def reward(text: str, answer: int) -> float:
    """A point for the right sum, and up to one more for answering in digits at all."""
    digits = sum(character in "0123456789" for character in text)
    return (str(answer) in text) + digits / max(len(text), 1)


@torch.no_grad()
def sample_group(model: torch.nn.Module, question: Question) -> Group:
    prompts = torch.tensor([question.prompt] * GROUP_SIZE, device=model.device)
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,  # Completions of one length need no padding.
        output_logits=True,
        return_dict_in_generate=True,
    )
    completions = output.sequences[:, len(question.prompt) :]
    log_probs = log_probs_of(completions, torch.stack(output.logits, 1))
    return Group(question, completions.tolist(), log_probs.tolist())


def log_probs_of(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def grpo_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    tokenizer: Tokenizer,
    groups: list[Group],
) -> float:
    """One update on the clipped objective, with advantages relative to each group."""
    all_rewards = []
    for group in groups:
        prompt, answer = group.question.prompt, group.question.answer
        rewards = torch.tensor([reward(tokenizer.decode(c), answer) for c in group.completions])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        tokens = torch.tensor([prompt + completion for completion in group.completions])
        tokens = tokens.to(model.device)
        logits = model(tokens, use_cache=False).logits[:, len(prompt) - 1 : -1]
        log_probs = log_probs_of(tokens[:, len(prompt) :], logits).cpu()
        ratio = (log_probs - torch.tensor(group.log_probs)).exp()
        objective = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-objective.mean() / len(groups)).backward()
        all_rewards.append(rewards)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return torch.cat(all_rewards).mean().item()
