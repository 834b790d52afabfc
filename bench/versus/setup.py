"""What is compared: the models, the servers, and the machine."""

import os
import platform
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# A choice for each of a server's tuned settings. A choice is flags, but for the peer's `weights`.
Settings = dict[str, str]

CPU_INFO = Path("/proc/cpuinfo")
THREADS = len(os.sched_getaffinity(0))
UNIFIED, DISAGGREGATED, PEER = "unified", "disaggregated", "llama-server"
TITLES = {UNIFIED: "Baton, unified", DISAGGREGATED: "Baton, disaggregated", PEER: "llama-server"}
WEIGHT_TYPES = ["bf16", "f16"]


class BenchError(Exception):
    """A run that would not measure what it claims to."""


@dataclass(frozen=True)
class Model:
    name: str
    # About how much longer it takes than the smallest. Latency limits and pauses grow with it.
    slowness: float
    owner: str = "HuggingFaceTB"


MODELS = {
    "135M": Model("SmolLM2-135M-Instruct", 1),
    "360M": Model("SmolLM2-360M-Instruct", 2.5),
    "granite": Model("granite-3.1-1b-a400m-instruct", 4, "ibm-granite"),
}
# The page has every row of these.
PAGE_MODELS = ["135M", "360M"]


@dataclass(frozen=True)
class Setup:
    baton: str
    llama_server: str
    gguf_folder: Path
    model: Model
    # Every length is divided by this.
    shrink: int

    def tokens(self, count: int) -> int:
        return max(count // self.shrink, min(count, 8))

    def gguf(self, weights: str) -> Path:
        return self.gguf_folder / f"{self.model.name}-{weights}.gguf"


def cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)$", CPU_INFO.read_text(), re.MULTILINE)
    return found[1] if found else ""


def machine() -> str:
    return f"{THREADS} cores of {cpu_info('model name') or platform.machine()}"


def features() -> str:
    """A digest of the processor's features. Virtual machines give processors of many generations one name."""
    return f"{zlib.crc32(cpu_info('(?:flags|Features)').encode()):08x}"
