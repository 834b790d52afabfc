"""A load is some requests, described once for both servers. This file writes them, sends them and checks the replies."""

import json
import random
import re
import time
import urllib.error
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from servers import LLAMA_GREEDY, call
from versus.setup import BenchError, Json

CHAT, COMPLETIONS, GENERATE, TOKENIZE = "/v1/chat/completions", "/v1/completions", "/generate", "/tokenize"
QUESTION = "List sixty large cities, each with its country and its population, and say whether it is on a coast. "
# How each API says that an answer has all the tokens that were asked for.
FULL_LENGTH = re.compile(r'"finish_reason":(?:"length"|\{[^}]*"type":"length")')


@dataclass(frozen=True)
class Load:
    """Each answer is greedy, unless `fields` say otherwise, and runs to its full length."""

    route: str = CHAT
    is_streamed: bool = True
    # The number of random tokens in a prompt, or 0 for `QUESTION`. /tokenize gets `QUESTION` this many times.
    prompt: int = 0
    answer: int = 128
    # Each client sends its requests one after another.
    clients: int = 1
    requests: int = 1
    # Random prompts are all new, or else go round so many, which are sent first to warm the cache.
    cycle: int = 0
    # The fields for both servers, and those for each. With `theirs` as None, llama-server lacks the feature.
    fields: Json = field(default_factory=dict)
    ours: Json = field(default_factory=dict)
    theirs: Json | None = field(default_factory=dict)
    # More fields for both, from a number that is new for each request.
    varying: Callable[[int], Json] | None = None
    # Patterns that each reply of Baton's, and of llama-server's, must have.
    shows: str = ""
    peer_shows: str = ""

    @property
    def tokens(self) -> int | None:
        """The tokens that its rate counts: the answers', or the prompts' if that is all the work."""
        if self.route == TOKENIZE or (self.answer <= 1 and not self.prompt):
            return None
        each: int = self.answer * self.fields.get("n", 1) if self.answer > 1 else self.prompt
        return each * self.clients * self.requests


@dataclass
class Client:
    """Sends one load to one server, again and again."""

    load: Load
    url: str
    is_peer: bool
    token_ids: range
    # Numbers that no other client of the server uses, so that no new prompt is cached.
    numbers: Iterator[int]
    sent: int = 0

    def warm_up(self) -> None:
        """Caches the prompts that repeat, and any grammar."""
        if self.load.cycle or not self.load.prompt:
            clients = [
                [self.body(min(self.load.answer, 2)) for _ in range(self.load.cycle or 1)]
                for _ in range(self.load.clients)
            ]
            self.send(clients)

    def seconds(self) -> float:
        """Times the load. Replies are read as they come, and are parsed only afterwards."""
        clients = [[self.body(self.load.answer) for _ in range(self.load.requests)] for _ in range(self.load.clients)]
        began = time.perf_counter()
        replies = self.send(clients)
        seconds = time.perf_counter() - began
        for reply in replies:
            self.check(reply)
        return seconds

    @property
    def route(self) -> str:
        return COMPLETIONS if self.is_peer and self.load.route == GENERATE else self.load.route

    def send(self, clients: list[list[Json]]) -> list[str]:
        def in_turn(bodies: list[Json]) -> list[str]:
            return [call(self.url + self.route, body) for body in bodies]

        try:
            with ThreadPoolExecutor(len(clients)) as pool:
                return [reply for replies in pool.map(in_turn, clients) for reply in replies]
        except urllib.error.HTTPError as refusal:
            raise BenchError(f"{refusal.code}: {refusal.read()[:300]!r}") from None

    def body(self, answer: int) -> Json:
        load, number = self.load, next(self.numbers)
        self.sent += 1
        if load.route == TOKENIZE:
            return {"content" if self.is_peer else "prompt": QUESTION * load.prompt}
        seed = f"{load.prompt} {self.sent % load.cycle}" if load.cycle else number
        prompt = random.Random(seed).choices(self.token_ids, k=load.prompt) or QUESTION
        sampling = (
            {"temperature": 0, "ignore_eos": True, "seed": 1}
            | load.fields
            | (load.varying(number) if load.varying else {})
        )
        body: Json = {"stream": load.is_streamed}
        if self.route == GENERATE:
            body |= {
                "input_ids" if load.prompt else "text": prompt,
                "sampling_params": sampling | {"max_new_tokens": answer},
            }
        else:
            body |= {"messages": [{"role": "user", "content": prompt}]} if self.route == CHAT else {"prompt": prompt}
            body |= sampling | {"max_tokens": answer}
        if self.is_peer:
            return body | (LLAMA_GREEDY if sampling["temperature"] == 0 else {}) | (load.theirs or {})
        return body | load.ours

    def check(self, reply: str) -> None:
        if self.load.route == TOKENIZE:
            is_whole = len(json.loads(reply)["tokens"]) > self.load.prompt
        else:
            is_whole = len(FULL_LENGTH.findall(reply)) == self.load.fields.get("n", 1)
        pattern = self.load.peer_shows if self.is_peer else self.load.shows
        if not is_whole or not re.search(pattern, reply):
            fault = f"lacks {pattern}" if is_whole else "is cut short"
            raise BenchError(f"a reply of {'llama-server' if self.is_peer else 'Baton'} {fault}: {reply[-500:]!r}")
