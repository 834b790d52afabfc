#!/usr/bin/env python3
"""Train SmolLM2-135M with GRPO to answer in about twelve tokens. PyTorch takes the gradients, and Baton makes the rollouts.

example:
  pip install torch transformers
  baton up &
  examples/grpo.py
"""

import argparse
import json
import random
import shutil
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

TOPICS = "rain bees Rome chess bread Mars tides jazz gold owls sleep maps wind tea fire trains snow ants glass rivers"
QUESTIONS = [
    f"{opening} {topic}."
    for topic in TOPICS.split()
    for opening in ("Write a short sentence about", "Give me a few words on")
]
WANTED_TOKENS, MAX_TOKENS = 12, 32
# PPO's limit on how far a token's probability may be from the one that it was sampled with.
CLIP = 0.2
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, body: dict[str, Any]) -> Any:
    with HTTP.open(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def roll_out(url: str, question: str, samples: int, seed: int) -> Any:
    """A group of answers, as token ids with their logprobs. No text is tokenized again, so no token can change."""
    messages = [{"role": "user", "content": question}]
    sampling = {
        "n": samples,
        "seed": seed,
        "temperature": 1,
        "top_p": 1,
        "top_k": -1,
        "max_tokens": MAX_TOKENS,
    }
    asked = {"logprobs": True, "return_token_ids": True}
    return post(f"{url}/v1/chat/completions", {"messages": messages, **sampling, **asked})


def reward(choice: Any) -> float:
    return 1 - abs(len(choice["token_ids"]) - WANTED_TOKENS) / (MAX_TOKENS - WANTED_TOKENS)


def loss_of(model: Any, group: Any) -> tuple[Any, float]:
    """A group's loss, and the mean distance between the trainer's logprobs and the rollout's."""
    choices, prompt = group["choices"], group["prompt_token_ids"]

    def padded(rows: list[list[Any]]) -> Any:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    tokens = padded([choice["token_ids"] for choice in choices])
    mask = padded([[1.0] * len(choice["token_ids"]) for choice in choices])
    sampled = padded([[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in choices])
    inputs = torch.cat([torch.tensor(prompt).expand(len(choices), -1), tokens[:, :-1]], dim=1)
    # The cluster has the weights in bf16. Without this, the trainer would see steps that are too small for those to show.
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(inputs, logits_to_keep=tokens.shape[1]).logits.float()
    drift = (logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0] - sampled) * mask

    rewards = torch.tensor([reward(choice) for choice in choices])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    gains = torch.minimum(drift.exp() * advantages, drift.exp().clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains * mask).sum(1) / mask.sum(1)).mean(), float(drift.detach().abs().sum() / mask.sum())


def publish(url: str, model: Any, folder: Path, step: int) -> float:
    """Has the cluster serve the model, and gives the seconds that took. A worker that restarts reads the files again."""
    path = folder / str(step)
    model.save_pretrained(path, state_dict={k: v.bfloat16() for k, v in model.named_parameters()})
    began = time.monotonic()
    post(
        f"{url}/update_weights_from_disk",
        {"model_path": str(path), "weight_version": str(step)},
    )
    seconds = time.monotonic() - began
    shutil.rmtree(folder / str(step - 1), ignore_errors=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--url",
        default="http://127.0.0.1:30000",
        help="a cluster on this host that serves the model",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--folder",
        type=Path,
        help="for checkpoints; the last one stays [default: a new one]",
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--questions", type=int, default=4, help="in a step")
    parser.add_argument("--samples", type=int, default=8, help="of each question")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()

    folder = (args.folder or Path(tempfile.mkdtemp(prefix="grpo-"))).resolve()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, weight_decay=0)
    chooser = random.Random(0)
    print("| Step | Mean reward | Mean tokens | Logprobs differ by | Update, s |\n|---|---|---|---|---|")
    for step in range(args.steps):
        seconds = publish(args.url, model, folder, step)
        groups = [roll_out(args.url, it, args.samples, step) for it in chooser.sample(QUESTIONS, args.questions)]
        assert all(group["metadata"]["weight_version"] == str(step) for group in groups)
        drift = 0.0
        for group in groups:
            loss, distance = loss_of(model, group)
            (loss / len(groups)).backward()
            drift += distance / len(groups)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        choices = [choice for group in groups for choice in group["choices"]]
        mean = sum(map(reward, choices)) / len(choices)
        tokens = sum(len(choice["token_ids"]) for choice in choices) / len(choices)
        print(
            f"| {step} | {mean:.2f} | {tokens:.1f} | {drift:.3f} | {seconds:.2f} |",
            flush=True,
        )
    publish(args.url, model, folder, args.steps)
    print(f"\nThe cluster serves {folder / str(args.steps)}.")


if __name__ == "__main__":
    main()
