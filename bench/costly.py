"""Requests that are costly outside the model, and requests that are past a limit, for neighbours.py."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servers import TOKEN_IDS

Body = dict[str, Any]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SMALL_SCHEMA = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}


@dataclass(frozen=True)
class Call:
    body: Body
    path: str = COMPLETIONS
    # Its client leaves after this many seconds, if the reply has not ended.
    timeout: float = 60
    reads: bool = True


Load = Callable[[random.Random], Call]


def ordinary(rng: random.Random, prompt_tokens: int = 32, **fields: Any) -> Body:
    return {"prompt": rng.choices(TOKEN_IDS, k=prompt_tokens), "max_tokens": 8, "ignore_eos": True, "seed": 1} | fields


def word(rng: random.Random, letters: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=letters))


def intersection(rng: random.Random, count: int = 60) -> Body:
    return {"type": "string", "allOf": [{"pattern": f".*{word(rng, 2)}.*"} for _ in range(count)]}


def large_schema(rng: random.Random) -> Body:
    return {"enum": [word(rng, 8) for _ in range(20_000)]}


def long_texts(count: int) -> Body:
    return {"prompt": ["a1." * 83_000] * count}


def scored(rng: random.Random, top: int) -> Body:
    return ordinary(rng, 250, echo=True, logprobs=top, n=128, max_tokens=0)


def schema(rng: random.Random) -> Body:
    """One of several shapes that llguidance finds hard, at a random size."""
    size = int(2 ** rng.uniform(2, 11))
    shapes: list[Callable[[], Body]] = [
        lambda: intersection(rng, size),
        lambda: {"enum": [word(rng, 8) for _ in range(8 * size)]},
        lambda: {"const": word(rng, 100 * size)},
        lambda: {"type": "object", "properties": {word(rng, 6): {"type": "integer"} for _ in range(size)}},
        lambda: {"type": "object", "patternProperties": {f"^{word(rng, 6)}$": {} for _ in range(size)}},
        lambda: {"oneOf": [{"required": [word(rng, 6)]} for _ in range(size)]},
        lambda: {"const": word(rng, 50 * size), "anyOf": [{"minLength": least} for least in range(size)]},
    ]
    return rng.choice(shapes)()


def generated(rng: random.Random) -> Call:
    """A request within every limit on size, from a client that may leave early or not read."""
    size = int(2 ** rng.uniform(2, 11))
    regexes = [".?" * (size - 1) + "b", f"(a|b)*a(a|b){{{size}}}", f"a{{{1000 * size}}}", rf"(\w{{1,{size}}} ){{{size}}}"]
    shapes: list[Callable[[], tuple[str, Body]]] = [
        lambda: (COMPLETIONS, ordinary(rng, json_schema=schema(rng))),
        lambda: (COMPLETIONS, ordinary(rng, json_schema=schema(rng))),
        lambda: (COMPLETIONS, ordinary(rng, regex=rng.choice(regexes))),
        lambda: (COMPLETIONS, ordinary(rng, stop=[word(rng, 1024) for _ in range(64)], echo=True, logprobs=128)),
        lambda: (COMPLETIONS, ordinary(rng) | {f"{at:x}": 0 for at in range(200 * size)}),
        lambda: ("/tokenize", long_texts(1 + size // 64 % 32)),
        lambda: ("/tokenize", {"messages": [{"role": "user", "content": "a"}] * (8 * size)}),
        lambda: ("/detokenize", {"tokens": rng.choices(TOKEN_IDS, k=400 * size)}),
    ]
    path, body = rng.choice(shapes)()
    return Call(body, path, timeout=rng.uniform(0.2, 2), reads=rng.random() < 0.7)


def oversized() -> dict[str, tuple[Call, str]]:
    """By limit: a request that is past it, and how the refusal names it."""
    message = {"role": "user", "content": "a"}
    calls: dict[str, tuple[Body, str]] = {
        "body": ({"prompt": "a" * (9 << 20)}, "8 MiB"),
        "JSON values": ({"prompt": [1] * (2 << 20)}, "1048576"),
        "context, as ids": ({"prompt": [1000] * 40_000}, "32768"),
        "context, as 200 KB of text": ({"prompt": "word " * 40_000}, "32768"),
        "context, as 7 MB of text": ({"prompt": "a1." * 2_400_000}, "32768"),
        "n": ({"prompt": "a", "n": 129}, "128"),
        "stop strings": ({"prompt": "a", "stop": ["a"] * 100_000}, "64"),
        "logit_bias": ({"prompt": "a", "logit_bias": dict.fromkeys(range(40_000), 1)}, "4096"),
        "regex": ({"prompt": "a", "regex": "a?" * 100_000}, "4096"),
        "grammar": ({"prompt": "a", "json_schema": {"const": "a" * 4_000_000}}, "262144"),
        "top logprobs": ({"prompt": "a", "n": 128, "logprobs": 128, "max_tokens": 1000}, "4194304"),
    }
    chat = {"messages": (Call({"messages": [message] * 40_000}, CHAT), "65536")}
    return {name: (Call(body), limit) for name, (body, limit) in calls.items()} | chat
