"""The rates that this machine's arithmetic and memory allow a model: its roofline."""

import json
import subprocess
from dataclasses import dataclass

from .setup import Model

KV_VALUE_BYTES = 2


@dataclass(frozen=True)
class Limits:
    """Each is for a second."""

    flops: float
    integer_operations: float
    memory_bytes: float

    @staticmethod
    def measure(baton: str, cpu_kernels: str | None = None) -> "Limits":
        """Those of the processor's fastest instructions, unless others are named."""
        command = [baton, "bench", "kernels", "--device=cpu", "--layers=none", "--json"]
        command += [f"--cpu-kernels={cpu_kernels}"] if cpu_kernels else []
        limits = json.loads(subprocess.check_output(command))["limits"]
        flops = limits["flops_per_second"]
        return Limits(flops, limits.get("integer_ops_per_second") or flops, limits["bytes_per_second"])

    def __str__(self) -> str:
        rates = self.flops / 1e9, self.integer_operations / 1e9, self.memory_bytes / 1e9
        return "The machine's limits were {:,.0f} GFLOP/s, {:,.0f} G integer operations/s and {:.0f} GB/s.".format(
            *rates
        )

    def prefill(self, model: Model, is_quantized: bool, tokens: int) -> float:
        """Tokens a second for one prompt, if only its products and its attention took time."""
        return 1 / self.arithmetic_seconds(model, is_quantized, tokens / 2)

    def decode(self, model: Model, is_quantized: bool, weight_bytes: int, streams: int, context: float) -> float:
        """Tokens a second, if a step took the longer of its arithmetic and of reading the weights and the KV once."""
        read = weight_bytes + streams * context * 2 * model.key_width * KV_VALUE_BYTES
        return streams / max(read / self.memory_bytes, streams * self.arithmetic_seconds(model, is_quantized, context))

    def arithmetic_seconds(self, model: Model, is_quantized: bool, context: float) -> float:
        products = 2 * model.layer_weights / (self.integer_operations if is_quantized else self.flops)
        return products + 4 * model.query_width * context / self.flops
