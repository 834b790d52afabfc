"""Times PyTorch on the cases of `baton bench kernels --json`, and shows Baton's rates beside it and the design targets."""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Call = Callable[[int], object]

DECODE_SHARE_OF_COPY = 0.85
PREFILL_FLOPS = 500e12
COMPARED = ("matmuls", "gated_mlp", "decode_attention", "prefill_attention")
CALLS = 16
ROUNDS = 5
SKIPPED = 77


class Peer:
    """PyTorch in bf16. As in Baton's benchmark, calls take the layers in turn, so that none is cached."""

    def __init__(self, device: str, shape: Json) -> None:
        self.torch: Any = importlib.import_module("torch")
        self.device, self.shape = device, shape
        if device == "cuda" and not self.torch.cuda.is_available():
            raise ImportError("PyTorch sees no GPU")

    def random(self, *sizes: int) -> Any:
        return self.torch.randn(*sizes, device=self.device, dtype=self.torch.bfloat16)

    def layers(self, *sizes: int) -> list[Any]:
        return [self.random(*sizes) for _ in range(self.shape["layers"])]

    def time(self, call: Call) -> float:
        """The median seconds of a call. On a GPU the calls are replayed from a graph, which leaves Python out."""

        def calls() -> None:
            for number in range(CALLS):
                call(number % self.shape["layers"])

        calls()
        run, wait = calls, self.torch.cpu.synchronize
        if self.device == "cuda":
            graph = self.torch.cuda.CUDAGraph()
            with self.torch.cuda.graph(graph):
                calls()
            run, wait = graph.replay, self.torch.cuda.synchronize
        rounds = []
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            run()
            wait()
            rounds.append((time.perf_counter() - start) / CALLS)
        return statistics.median(rounds[1:])

    def products(self, rows: int, sizes: list[tuple[int, int]]) -> Call:
        operands = [(self.random(rows, inputs), self.layers(outputs, inputs)) for outputs, inputs in sizes]
        return lambda layer: [self.torch.nn.functional.linear(x, weights[layer]) for x, weights in operands]

    def attention(self, sequences: int, tokens: int, context: int) -> Call:
        """K and V are contiguous here, and paged in Baton."""
        heads, kv_heads, head_dim = (self.shape[size] for size in ("heads", "kv_heads", "head_dim"))
        options: Json = {}
        if tokens == 1:
            # The heads that share K and V become the queries of one head, so that those are read once.
            heads, tokens = kv_heads, heads // kv_heads
        elif tokens == context:
            # In this form PyTorch can use cuDNN, its fastest.
            options = {"is_causal": True, "enable_gqa": True}
        else:
            kv_heads = heads
            options["attn_mask"] = importlib.import_module("torch.nn.attention.bias").causal_lower_right(tokens, context)
        queries = self.random(sequences, heads, tokens, head_dim)
        keys, values = (self.layers(sequences, kv_heads, context, head_dim) for _ in range(2))
        attend = self.torch.nn.functional.scaled_dot_product_attention
        return lambda layer: attend(queries, keys[layer], values[layer], **options)

    def seconds(self, case: Json) -> float:
        hidden, intermediate, head_dim = (self.shape[size] for size in ("hidden", "intermediate", "head_dim"))
        queries, rows = self.shape["heads"] * head_dim, case["sequences"] * case["tokens"]
        if case["name"] == "matmuls":
            qkv = queries + 2 * self.shape["kv_heads"] * head_dim
            return self.time(self.products(rows, [(qkv, hidden), (hidden, queries), (hidden, intermediate)]))
        if case["name"] == "gated_mlp":
            # The product alone, without Baton's activation.
            return self.time(self.products(rows, [(2 * intermediate, hidden)]))
        return self.time(self.attention(case["sequences"], case["tokens"], case["context"]))


def rate(case: Json, seconds: float) -> str:
    """Decode is bound by memory, and prefill by arithmetic."""
    if case["tokens"] == 1 or not case["flops"]:
        return f"{case['bytes'] / seconds / 1e9:.0f} GB/s"
    return f"{case['flops'] / seconds / 1e12:.0f} TFLOP/s"


def show_targets(report: Json) -> None:
    limits = report["limits"]
    print(f"{report['device']}, at the shape of {report['shape']['name']}")
    print(f"copy: {limits['bytes_per_second'] / 1e9:.1f} GB/s; cuBLAS: {limits['flops_per_second'] / 1e12:.3f} TFLOP/s")
    if report["warning"]:
        print(report["warning"])
        return
    largest = {case["name"]: case for case in sorted(report["kernels"], key=lambda case: case["flops"])}
    decode, prefill = largest["decode_attention"], largest["prefill_attention"]
    share, flops = decode["share_of_memory"], prefill["flops"] / prefill["seconds"]
    verdicts = ["met" if met else "MISSED" for met in (share >= DECODE_SHARE_OF_COPY, flops >= PREFILL_FLOPS)]
    print(f"decode attention: {share:.1%} of copy; the H100 target of {DECODE_SHARE_OF_COPY:.0%} is {verdicts[0]}")
    print(f"prefill attention: {flops / 1e12:.1f} TFLOP/s; the H100 target of {PREFILL_FLOPS / 1e12:.0f} is {verdicts[1]}")


def show_rates(report: Json, deterministic: Json | None, peer: Peer | None) -> bool:
    """Gives whether PyTorch ran every case that it was given."""
    row, is_whole = "{:<24}{:>10}{:>7}{:>8}{:>17}{:>17}{:>17}".format, True
    print(row("KERNEL", "SEQUENCES", "TOKENS", "CONTEXT", "BATON", "DETERMINISTIC", "PYTORCH"))
    for index, case in enumerate(report["kernels"]):
        invariant = rate(case, deterministic["kernels"][index]["seconds"]) if deterministic else "-"
        try:
            theirs = rate(case, peer.seconds(case)) if peer and case["name"] in COMPARED else "-"
        except RuntimeError as error:
            theirs, is_whole = f" FAILED: {error}", False
        sizes = (case[size] for size in ("sequences", "tokens", "context"))
        print(row(case["name"], *sizes, rate(case, case["seconds"]), invariant, theirs))
    return is_whole


def show_formats(report: Json, quantized: list[Path]) -> None:
    """Shows how many times as fast as bf16 each format multiplies."""
    reports = {path.stem: json.loads(text)["kernels"] for path in quantized if (text := path.read_text())}
    row = ("{:<24}{:>10}{:>7}" + "{:>17}" * len(reports)).format
    print(row("SPEED OVER BF16", "SEQUENCES", "TOKENS", *map(str.upper, reports)))
    for index, case in enumerate(report["kernels"]):
        if case["name"] in ("matmuls", "gated_mlp"):
            ratios = (f"{case['seconds'] / cases[index]['seconds']:.2f}" for cases in reports.values())
            print(row(case["name"], case["sequences"], case["tokens"], *ratios))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("deterministic_rates", type=Path, help="empty if that run failed")
    parser.add_argument("quantized_rates", type=Path, nargs="*", help="each is named after its format")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="where PyTorch computes")
    args = parser.parse_args()
    report = json.loads(args.rates.read_text())
    deterministic = json.loads(args.deterministic_rates.read_text() or "null")
    show_targets(report)
    show_formats(report, args.quantized_rates)
    try:
        peer = Peer(args.device, report["shape"])
    except ImportError as error:
        show_rates(report, deterministic, None)
        print(f"there is no PyTorch to compare with ({error})")
        return SKIPPED
    print(f"PyTorch {peer.torch.__version__} on {args.device}")
    return 0 if show_rates(report, deterministic, peer) else 1


if __name__ == "__main__":
    sys.exit(main())
