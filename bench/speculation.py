#!/usr/bin/env python3
"""Time speculative decoding against the same server without it, and beside llama-server with its own.

Every server is started once, and they take turns on each task. A rate counts the tokens after each answer's first.
Baton's answers must be the same text with and without drafts. llama-server gets the best of several settings.
"""

import argparse
import json
import shlex
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from features.tasks import CHAT, EDITS, EXTRACTIONS, RAMBLES, SUBJECTS
from servers import (
    HTTP,
    LLAMA_GREEDY,
    TIMEOUT_SECONDS,
    figure,
    gguf_path,
    llama_server,
    make_parser,
    markdown,
    positive,
    server,
    stop_servers_on_sigterm,
)
from versus.setup import MODELS, BenchError, Json

DRAFT_MODEL, DRAFT_WEIGHTS = "135M", "Q8_0"
WEIGHTS = {"1.7B": "Q4_K_M", "135M": "Q4_0"}
PEER_DRAFTERS = {
    "NGRAM": [
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
        "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16",
        "--spec-type ngram-mod",
    ],
    "STANDALONE": [
        "--spec-type draft-simple --spec-draft-n-max 3",
        "--spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0.6",
    ],
}


@dataclass(frozen=True)
class Task:
    title: str
    bodies: list[Json]
    model: str = "1.7B"
    algorithm: str = "NGRAM"
    is_concurrent: bool = False
    # Multiplies the rounds. A short task is noisy, and a cost of a few percent needs many.
    repeats: int = 1


SIXTEEN = [{"messages": [{"role": "user", "content": f"Tell me about {it}."}], "max_tokens": 128} for it in SUBJECTS]
TASKS = {
    "edit": Task("Editing a given text", EDITS),
    "json": Task("JSON under a schema", EXTRACTIONS),
    "chat": Task("Chat, with a draft model", CHAT, algorithm="STANDALONE"),
    "chat-ngram": Task("Chat", CHAT),
    "fail": Task("Sampling at temperature 1.5", RAMBLES, "135M", repeats=4),
    "fail-draft": Task("Sampling at temperature 1.5, with a draft model", RAMBLES[:1], algorithm="STANDALONE"),
    "16": Task("Chat, 16 streams", SIXTEEN, "135M", is_concurrent=True, repeats=8),
}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first: float
    last: float


def ask(url: str, body: Json, is_peer: bool) -> Answer:
    body = {"temperature": 0, "seed": 1, "stream": True, "stream_options": {"include_usage": True}} | body
    if is_peer:
        body |= LLAMA_GREEDY if body["temperature"] == 0 else {"top_k": 0, "top_p": 1, "min_p": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with HTTP.open(request, timeout=TIMEOUT_SECONDS) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line[6:])) for at, line in lines]
    pieces = [(at, text) for at, it in events for choice in it["choices"] if (text := choice["delta"].get("content"))]
    tokens = events[-1][1]["usage"]["completion_tokens"]
    return Answer("".join(text for _, text in pieces), tokens, pieces[0][0], events[-1][0])


def run(task: Task, url: str, is_peer: bool) -> tuple[float, list[str]]:
    """The rate in tokens a second, and the answers."""
    with ThreadPoolExecutor(len(task.bodies) if task.is_concurrent else 1) as pool:
        answers = list(pool.map(lambda body: ask(url, body, is_peer), task.bodies))
    span = max(it.last for it in answers) - min(it.first for it in answers)
    seconds = span if task.is_concurrent else sum(it.last - it.first for it in answers)
    return sum(it.tokens - 1 for it in answers) / seconds, [it.text for it in answers]


def weights(args: argparse.Namespace, model: str, kind: str) -> str:
    return MODELS[model].hub_name if args.sixteen_bit else str(gguf_path(args.gguf_folder, MODELS[model].name, kind))


def measure(args: argparse.Namespace, task: Task) -> list[str]:
    """One row of the table."""
    path, draft = weights(args, task.model, WEIGHTS[task.model]), weights(args, DRAFT_MODEL, DRAFT_WEIGHTS)
    has_draft, slots = task.algorithm == "STANDALONE", len(task.bodies) if task.is_concurrent else 1
    ours = argparse.Namespace(baton=args.baton, model_path=path)
    with ExitStack() as stack:

        def baton(*flags: str) -> tuple[str, bool]:
            return stack.enter_context(server(ours, "up", "--device=cpu", "--max-total-tokens=4096", *flags)), False

        def peer(flags: str) -> tuple[str, bool]:
            words = ["-m", path, *shlex.split(f"-np {slots} -c {slots * 1024} -fa on --cache-ram 0 {flags}")]
            words += ["-md", draft] if has_draft and flags else []
            return stack.enter_context(llama_server(args.llama_server, *words)), True

        drafting = [f"--speculative-algorithm={task.algorithm}"]
        servers = [baton(), baton(*drafting, *[f"--speculative-draft-model-path={draft}"] * has_draft)]
        if args.llama_server:
            trial = task if task.is_concurrent else replace(task, bodies=task.bodies[:1])
            candidates = [peer(flags) for flags in PEER_DRAFTERS[task.algorithm]]
            best = max(range(len(candidates)), key=lambda at: run(trial, *candidates[at])[0])
            peer_flags = PEER_DRAFTERS[task.algorithm][best]
            # ngram-mod remembers earlier answers, so llama-server starts afresh and answers each request once.
            servers += [peer(""), peer(peer_flags)]
        rates: list[list[float]] = [[] for _ in servers]
        for turn in range(args.rounds * task.repeats):
            texts = {}
            for at in range(len(servers) if turn == 0 else 2)[:: -1 if turn % 2 else 1]:
                rate, texts[at] = run(task, *servers[at])
                rates[at].append(rate)
            if texts[0] != texts[1]:
                raise BenchError(f"drafts changed an answer in {task.title!r}")
    ratios = [drafted / plain for plain, drafted in zip(rates[0], rates[1])]
    cells = [f"{task.title}, {task.model}", *(figure(statistics.median(it)) for it in rates[:2])]
    cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells + ([figure(rates[2][0]), figure(rates[3][0]), f"`{peer_flags}`"] if args.llama_server else [])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--llama-server", help="without it, only Baton is timed")
    parser.add_argument("--gguf-folder", type=Path, default=Path(), help="where make_gguf.py has put the files")
    parser.add_argument("--sixteen-bit", action="store_true", help="serve the checkpoints, and not the GGUF files")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=positive, default=3, help="Baton's; llama-server has one")
    args = parser.parse_args()
    if args.sixteen_bit and args.llama_server:
        parser.error("llama-server needs the GGUF files")
    stop_servers_on_sigterm()
    header = ["Task", "No drafts", "Drafts", "Ratio (rounds)"]
    header += ["llama-server", "With its drafts", "Its drafter"] if args.llama_server else []
    print(markdown(header, [measure(args, TASKS[name]) for name in args.tasks]))


if __name__ == "__main__":
    main()
