"""Each load, and the figure that is drawn from it. A result has that `value`, and may have more."""

import itertools
import json
import math
import statistics
import tempfile

from .contenders import Contender
from .setup import CLUSTER, FORCED, PEER, UNIFIED, UNTUNED, BenchError, Json, Setup

GAP_STREAMS = 4
# Enough to outlast the prompts. A stream that is not held up needs more, and what it does afterwards is not measured.
GAP_STREAM_TOKENS = {PEER: 128, UNIFIED: 320, UNTUNED: 320, CLUSTER: 480, FORCED: 480}
GAP_PROMPT_TOKENS = 1500
GAP_ARRIVAL_SECONDS = [0.5, 1.0]

L1_TOKENS, L2_RATIO = 2048, 2
# Each conversation just fits 512 tokens, so that together they are four times L1.
CONVERSATIONS, TURNS = 16, 2
OPENING_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 422, 32, 12
MAX_TTFT_SECONDS, MAX_TPOT_SECONDS = 1.0, 0.1
# Each run of the search lasts at least this long, and has at least so many requests.
RUN_SECONDS, RUN_REQUESTS = 6, 20
REFINEMENTS = 3
# Where the search starts. It only saves time, because both are among the rates that doubling and halving reach.
FIRST_RATE, PEER_FIRST_RATE = 8, 2


def prefill(tokens: int, server: Contender, seed: int, prompts: int = 1) -> Json:
    tokens = server.setup.tokens(tokens)
    run = server.cold_run(f"--requests {prompts} --input-tokens {tokens} --output-tokens 1", seed)
    return {"value": tokens / run["ttft"]["mean"]}


def decode(streams: int, server: Contender, seed: int, most_tokens: int = 1 << 20) -> Json:
    """The streams' summed rate while all of them decode: from the last first token to the first last one."""
    prompt_tokens, tokens = server.setup.model.decode_tokens
    prompt_tokens, tokens = server.setup.tokens(prompt_tokens), min(tokens, most_tokens)
    flags = f"--requests {streams} --concurrency {streams} --input-tokens {prompt_tokens}"
    run = server.cold_run(f"{flags} --output-tokens {tokens}", seed)
    timelines = [it["events"] for it in run["timelines"]]
    start, end = max(events[0] for events in timelines), min(events[-1] for events in timelines)
    total = 0.0
    for events in timelines:
        inside = [at for at in events if start <= at <= end]
        if len(inside) < max(2, len(events) / 4):
            raise BenchError(f"the streams of {server.name} hardly overlapped, so it did not batch them")
        # An event may hold several tokens.
        total += (len(inside) - 1) * tokens / len(events) / (inside[-1] - inside[0])
    return {"value": total}


def gap(server: Contender, seed: int) -> Json:
    """The p99 gap in milliseconds, over the time in which a long prompt is waiting or being computed."""
    setup = server.setup
    requests = [(0.0, 16, setup.tokens(GAP_STREAM_TOKENS[server.name]))] * GAP_STREAMS
    for seconds in GAP_ARRIVAL_SECONDS:
        requests.append((seconds * setup.model.slowness / setup.shrink, setup.tokens(GAP_PROMPT_TOKENS), 1))
    ids = itertools.count()
    with tempfile.NamedTemporaryFile("w") as trace:
        for seconds, prompt_tokens, tokens in requests:
            line = {"timestamp": 1e3 * seconds, "input_length": prompt_tokens, "output_length": tokens}
            print(json.dumps(line | {"hash_ids": list(itertools.islice(ids, 3))}), file=trace, flush=True)
        timelines = server.cold_run(f"--trace {trace.name}", seed)["timelines"]
    streams = [it["events"] for it in timelines[:GAP_STREAMS]]
    waits = [(it["sent"], it["events"][0]) for it in timelines[GAP_STREAMS:]]
    if any(events[-1] < waits[0][1] for events in streams):
        raise BenchError(f"a stream of {server.name} ended before the first long prompt was computed")
    pairs = [pair for events in streams for pair in itertools.pairwise(events)]
    gaps = sorted(end - start for start, end in pairs if any(start < done and sent < end for sent, done in waits))
    first_token = statistics.mean(done - sent for sent, done in waits)
    return {"value": 1e3 * gaps[math.ceil(0.99 * len(gaps)) - 1], "first_token_seconds": first_token}


def conversations(setup: Setup) -> str:
    flags = f"--load multi-turn --warm-up --groups {CONVERSATIONS} --turns {TURNS} --requests {RUN_REQUESTS}"
    flags += f" --prefix-tokens {setup.tokens(OPENING_TOKENS)} --input-tokens {setup.tokens(QUESTION_TOKENS)}"
    ttft, tpot = (
        limit * setup.model.slowness / math.sqrt(setup.shrink) for limit in (MAX_TTFT_SECONDS, MAX_TPOT_SECONDS)
    )
    return f"{flags} --output-tokens {ANSWER_TOKENS} --max-ttft {ttft} --max-tpot {tpot}"


def goodput(server: Contender, seed: int) -> Json:
    setup = server.setup
    rate = (PEER_FIRST_RATE if server.name == PEER else FIRST_RATE) / setup.model.slowness * math.sqrt(setup.shrink)
    seconds = RUN_SECONDS * setup.model.slowness / math.sqrt(setup.shrink)
    search = f"--goodput --rate {rate} --min-duration {seconds} --refinements {REFINEMENTS}"
    report = server.report(f"{conversations(setup)} {search}", seed)
    if any(run["short"] for run in report["runs"]):
        raise BenchError(f"{server.name} cut answers short")
    if report["goodput"]["failing_rate"] is None:
        raise BenchError(f"{server.name} met the limits at every rate, so the load is too small to find its goodput")
    fields = ["pace", "requests_per_second", "sent", "within_limits", "failed", "hit_rate"]
    runs = [{field: run[field] for field in fields} for run in report["runs"]]
    return {"value": report["goodput"]["requests_per_second"] or 0.0, "runs": runs}


def good_rate(server: Contender, seed: int) -> Json:
    """Requests a second within the limits, two at a time. It replaces goodput in tuning, at a fifth of the cost."""
    run = server.report(f"{conversations(server.setup)} --concurrency 2", seed)["runs"][0]
    return {"value": run["within_limits"] / run["seconds"]}
