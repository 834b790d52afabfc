"""Serves a Llama of the 8B shape with random weights: checks its logprobs and its bits, and measures its speed beside
any peer that is installed.

ci/gpu-check packs bench/servers.py beside it.
"""

import argparse
import importlib
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peers import PEERS
from servers import TOKEN_IDS, DidNotStart, bench_serve, call, figure, markdown, server

Json = dict[str, Any]
Rates = dict[str, float]

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
}
SMALL_SHAPE = SHAPE | {"hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 30000}
DETERMINISTIC = "--enable-deterministic-inference"
# It crosses three of attention's splits.
SCORED_TOKENS = 1600
PREFILL_TOKENS = (1024, 4096, 16384)
STREAMS = (1, 16, 64, 256)
STREAM_PROMPT_TOKENS = 512
# Requests, how many at once, and the tokens of a prompt and of an answer.
MIXED_LOAD = (256, 64, 1024, 128)
WARM_UP_LOAD = (64, 64, 512, 8)
# A trial on the CPU divides the loads by this.
TRIAL_SCALE = 32
ONE_STREAM_SHARE = 0.8
DETERMINISTIC_COST = 0.15
SKIPPED = 77


def prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(TOKEN_IDS, k=tokens)


def make_model(folder: Path, shape: Json, device: str) -> tuple[list[float], list[float]]:
    """Saves the model, and gives transformers' logprobs of the scored prompt in float32 and in bf16."""
    torch, transformers = (importlib.import_module(name) for name in ("torch", "transformers"))
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape, rope_theta=500000.0, rms_norm_eps=1e-5)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        ids = torch.tensor(prompt(0, SCORED_TOKENS))

        def logprobs() -> list[float]:
            logits = model(ids[None]).logits[0, :-1].float()
            return list(logits.log_softmax(-1).gather(1, ids[1:, None]).flatten().tolist())

        rounded = logprobs()
        model.float()
        exact = logprobs()
        model.to("meta")
    torch.cuda.empty_cache()
    return exact, rounded


def add_tokenizer(folder: Path, fixture: Path, vocab_size: int) -> None:
    """The fixture's tokenizer, with a word for every further id, so that each token is an event in a stream."""
    tokenizer = json.loads((fixture / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"Ġw{number}": number for number in range(len(vocab), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(fixture / name, folder)


class Cluster:
    def __init__(self, baton: str, url: str) -> None:
        self.baton, self.url = baton, url

    def call(self, path: str, body: Json | None = None) -> Json:
        return dict(json.loads(call(self.url + path, body)))

    def prompt_logprobs(self) -> list[float]:
        body = {"input_ids": prompt(0, SCORED_TOKENS), "return_logprob": True, "logprob_start_len": 0}
        reply = self.call("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
        return [scored[0] for scored in reply["meta_info"]["input_token_logprobs"][1:]]

    def sample(self, seed: int) -> Json:
        """The longer the prompt, the shorter the answer."""
        sampling = {"temperature": 0.8, "top_p": 0.9, "sampling_seed": seed, "ignore_eos": True}
        sampling["max_new_tokens"] = 256 // seed
        body = {"input_ids": prompt(seed, 37 + 301 * seed), "sampling_params": sampling, "return_logprob": True}
        return dict(self.call("/generate", body)["meta_info"])

    def bench(self, requests: int, streams: int, prompt_tokens: int, tokens: int) -> Json:
        load = f"--requests={requests} --concurrency={streams} --input-tokens={prompt_tokens} --output-tokens={tokens}"
        run: Json = bench_serve(self.baton, self.url, *load.split())["runs"][0]
        if run["failed"]:
            raise ChildProcessError(f"{run['failed']} of {run['sent']} requests failed: {run['failures']}")
        return run


@contextmanager
def cluster(args: argparse.Namespace, folder: Path, flags: str) -> Iterator[Cluster]:
    program = argparse.Namespace(baton=args.baton, model_path=folder)
    start = time.monotonic()
    with server(program, "up", f"--device={args.device}", "--handoff=always", *flags.split()) as url:
        print(f"baton up {flags}: ready in {time.monotonic() - start:.1f} s")
        yield Cluster(args.baton, url)


def show_error(name: str, logprobs: list[float], exact: list[float]) -> float:
    """Gives the mean."""
    errors = [abs(ours - theirs) for ours, theirs in zip(logprobs, exact, strict=True)]
    print(f"  {name} against float32: {statistics.mean(errors):.4f} on average, {max(errors):.4f} at worst")
    return statistics.mean(errors)


def show_speed(served: Cluster, scale: int) -> Rates:
    """Gives the tokens in a second under each load, whose sizes are all divided by `scale`."""

    def bench(*sizes: int) -> Json:
        return served.bench(*(max(size // scale, min(size, 2)) for size in sizes))

    bench(*WARM_UP_LOAD)
    rates = {}
    for tokens in PREFILL_TOKENS:
        seconds = bench(5, 1, tokens, 1)["ttft"]["p50"]
        rates[f"prefill of {tokens} tokens"] = tokens / seconds
        print(f"  prefill of {tokens} tokens: {1e3 * seconds:.1f} ms, {tokens / seconds:.0f} tokens/s")
    for streams in STREAMS:
        seconds = bench(streams, streams, STREAM_PROMPT_TOKENS, 256)["itl"]["p50"]
        rates[f"decode of {streams} streams"] = streams / seconds
        print(f"  decode of {streams} streams: {1e3 * seconds:.2f} ms a token, {streams / seconds:.0f} tokens/s")
    rates["mixed load"] = bench(*MIXED_LOAD)["output_tokens_per_second"]
    print(f"  mixed load: {rates['mixed load']:.0f} tokens/s of answers")
    return rates


def peer_speeds(args: argparse.Namespace, folder: Path, scale: int) -> dict[str, Rates]:
    """Leaves out a peer that is not installed, or that fails, and says so."""
    speeds = {}
    for peer in PEERS:
        if not (version := peer.version()):
            print(f"SKIPPED {peer.name}, which {peer.python()} does not have; {peer.package.upper()}_PYTHON names another")
            continue
        try:
            with peer.server(folder, args.tp_size) as url:
                print(f"{peer.name} {version}")
                speeds[f"{peer.name} {version}"] = show_speed(Cluster(args.baton, url), scale)
        except (DidNotStart, ChildProcessError) as error:
            print(f"SKIPPED {peer.name} {version}, which failed: {error}")
    return speeds


def show_table(own: dict[str, Rates], peers: dict[str, Rates]) -> None:
    def row(load: str) -> list[str]:
        best = max((rates[load] for rates in peers.values()), default=None)
        ratio = [f"{own['Baton'][load] / best:.2f}"] if best else []
        return [load, *(figure(rates[load]) for rates in (own | peers).values()), *ratio]

    header = ["Tokens/s", *own, *peers, *(["Baton over the best peer"] if peers else [])]
    print(markdown(header, [row(load) for load in own["Baton"]]))


def show_handoffs(served: Cluster) -> None:
    for tokens in PREFILL_TOKENS:
        seconds = served.bench(5, 1, tokens, 2)["ttft"]["p50"]
        print(f"  first token after {tokens} tokens: {1e3 * seconds:.1f} ms")


def weight_bytes(shape: Json) -> int:
    """The bytes of weights that a step reads: all but the embeddings."""
    hidden = shape["hidden_size"]
    kv_width = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    layer = 2 * hidden + 2 * kv_width + 3 * shape["intermediate_size"]
    return int(2 * hidden * (shape["num_hidden_layers"] * layer + shape["vocab_size"]))


def show_targets(default: Rates, deterministic: Rates, kernel_rates: Path, tp_size: int) -> None:
    def verdict(is_met: bool) -> str:
        return "met" if is_met else "MISSED"

    if kernel_rates.exists():
        copy = json.loads(kernel_rates.read_text())["limits"]["bytes_per_second"]
        share = default["decode of 1 streams"] * weight_bytes(SHAPE) / tp_size / copy
        target = f"the H100 target of {ONE_STREAM_SHARE:.0%} is {verdict(share >= ONE_STREAM_SHARE)}"
        print(f"one stream: {share:.1%} of the rate at which a copy would read the weights; {target}")
    cost, load = max((1 - deterministic[load] / rate, load) for load, rate in default.items())
    target = f"the H100 target of {DETERMINISTIC_COST:.0%} is {verdict(cost <= DETERMINISTIC_COST)}"
    print(f"deterministic mode costs at most {cost:.1%}, in the {load}; {target}")


def check_bits(served: Cluster, alone: list[Json]) -> bool:
    """Sends the requests at once: cold, then cached, then while the busiest decode worker is killed."""
    is_same = True
    for path in ("handed off", "cached", "through a death"):
        with ThreadPoolExecutor(len(alone)) as pool:
            pending = pool.map(served.sample, range(1, len(alone) + 1))
            if path == "through a death":
                time.sleep(0.3)
                workers = [it for it in served.call("/status")["workers"] if it["role"] == "decode"]
                victim = max(workers, key=lambda worker: worker["running"])
                os.kill(victim["pid"], signal.SIGKILL)
            replies = list(pending)
        if path == "through a death":
            what, count = "were running on the killed worker", victim["running"]
        else:
            what = "transferred_tokens" if path == "handed off" else "cached_tokens"
            count = sum(reply[what] for reply in replies)
        same = sum(a["output_token_logprobs"] == b["output_token_logprobs"] for a, b in zip(replies, alone, strict=True))
        print(f"  {path}: {same} of {len(alone)} answers have the bits that they had alone; {count} {what}")
        is_same &= same == len(alone) and count > 0
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baton")
    parser.add_argument("fixture", type=Path, help="a model to take the tokenizer of")
    parser.add_argument("kernel_rates", type=Path, help="from `baton bench kernels --json`, if it has run")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu takes a small shape, as a trial")
    parser.add_argument("--tp-size", type=int, default=1, help="for the servers whose speeds are compared")
    args = parser.parse_args()
    shape, scale = (SHAPE, 1) if args.device == "cuda" else (SMALL_SHAPE, TRIAL_SCALE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            exact, rounded = make_model(folder, shape, args.device)
        except ImportError as error:
            print(f"it needs PyTorch and transformers ({error})")
            return SKIPPED
        add_tokenizer(folder, args.fixture, shape["vocab_size"])
        bound = show_error("transformers in bf16", rounded, exact)
        errors, speeds = [], {}
        for column, mode in (("Baton", ""), ("Deterministic", DETERMINISTIC)):
            with cluster(args, folder, f"--prefill 0 --tp-size {args.tp_size} {mode}".strip()) as served:
                errors.append(show_error("Baton", served.prompt_logprobs(), exact))
                speeds[column] = show_speed(served, scale)
                alone = [served.sample(seed) for seed in range(1, 13) if mode]
        for transport in ("shm", "tcp") if args.device == "cuda" else ():
            with cluster(args, folder, f"--transport {transport}") as served:
                show_handoffs(served)
        with cluster(args, folder, f"--decode 2 --chunked-prefill-size 1000 {DETERMINISTIC}") as served:
            is_same = check_bits(served, alone)
        is_close = max(errors) <= bound
        if not is_close:
            print("FAILED: Baton is further from float32 than transformers in bf16 is")
        if args.device == "cuda":
            show_targets(speeds["Baton"], speeds["Deterministic"], args.kernel_rates, args.tp_size)
        else:
            print("This was a trial with smaller loads, so the rates mean nothing.")
        # A peer may use up the stage's time.
        show_table(speeds, {})
        if peers := peer_speeds(args, folder, scale):
            show_table(speeds, peers)
    return 0 if is_same and is_close else 1


if __name__ == "__main__":
    sys.exit(main())
