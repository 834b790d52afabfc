"""What is compared: the models, the servers, and the machine."""

import platform
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers import THREADS, gguf_path

Json = dict[str, Any]
# A choice for each of a server's tuned settings. A choice is flags, but for `weights`, which is a file's type.
Settings = dict[str, str]

CPU_INFO = Path("/proc/cpuinfo")
CLUSTER, UNIFIED, PEER, OPENVINO = "cluster", "unified", "llama-server", "OpenVINO"
# The cluster with a hand-off for every prompt, and the unified server at its default chunk.
FORCED, UNTUNED = "forced", "untuned"
# The flags of `baton up` for each server of ours.
LAYOUTS = {CLUSTER: [], FORCED: ["--handoff=always"], UNIFIED: ["--prefill=0"], UNTUNED: ["--prefill=0"]}
# The columns of a table.
TITLES = {CLUSTER: "Baton", FORCED: "Hand-offs forced", UNIFIED: "Unified", PEER: "llama-server"}
WEIGHT_TYPES = ["bf16", "f16"]


class BenchError(Exception):
    """A run that would not measure what it claims to."""


@dataclass(frozen=True)
class Model:
    name: str
    # About how much longer it takes than the smallest. Latency limits and pauses grow with it.
    slowness: float
    # The weights of the layers' matrices that a token is multiplied by.
    layer_weights: float
    # The layers times the width of their queries, and times that of their keys.
    query_width: int
    key_width: int
    owner: str = "HuggingFaceTB"
    # The tokens of each prompt and of each answer in the decode rows. The context is then 256 on average.
    decode_tokens: tuple[int, int] = (96, 320)

    @property
    def hub_name(self) -> str:
        return f"{self.owner}/{self.name}"


MODELS = {
    "135M": Model("SmolLM2-135M-Instruct", 1, 106e6, 30 * 576, 30 * 192),
    "360M": Model("SmolLM2-360M-Instruct", 2.5, 315e6, 32 * 960, 32 * 320),
    "1.7B": Model("SmolLM2-1.7B-Instruct", 12, 1611e6, 24 * 2048, 24 * 2048, decode_tokens=(16, 48)),
    "granite": Model("granite-3.1-1b-a400m-instruct", 4, 378e6, 24 * 1024, 24 * 512, "ibm-granite"),
}
# The page has every row of these.
PAGE_MODELS = ["135M"]


@dataclass(frozen=True)
class Setup:
    baton: str
    llama_server: str
    gguf_folder: Path
    model: Model
    # Every length is divided by this.
    shrink: int = 1
    # Baton's `--cpu-kernels`, if llama-server was built for that instruction set alone.
    cpu_kernels: str | None = None
    # A Python that has OpenVINO GenAI, and the folder of its models.
    openvino_python: str = "python3"
    openvino_folder: Path = Path()

    def tokens(self, count: int) -> int:
        return max(count // self.shrink, min(count, 8))

    def gguf(self, weights: str) -> Path:
        return gguf_path(self.gguf_folder, self.model.name, weights)

    def openvino_model(self, weights: str) -> Path:
        return self.openvino_folder / f"{self.model.name}-{weights}"


def cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)$", CPU_INFO.read_text(), re.MULTILINE)
    return found[1] if found else ""


def machine() -> str:
    return f"{THREADS} cores of {cpu_info('model name') or platform.machine()}"


def features() -> str:
    """A digest of the processor's features. Virtual machines give processors of many generations one name."""
    return f"{zlib.crc32(cpu_info('(?:flags|Features)').encode()):08x}"
