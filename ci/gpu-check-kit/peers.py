"""Starts SGLang and vLLM, where they are installed, to serve the same model as Baton."""

import os
import shutil
import subprocess
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from servers import peer_server

START_SECONDS = 300
# They stay on this machine, and report nothing.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    # What follows `python -m`, up to the model's folder.
    command: str
    tp_flag: str

    def setting(self, name: str, default: str) -> str:
        return os.environ.get(f"{self.package.upper()}_{name}", default)

    def python(self) -> str:
        return self.setting("PYTHON", sys.executable)

    def version(self) -> str | None:
        """None if it is not installed."""
        program = f"import importlib.metadata as it; print(it.version('{self.package}'))"
        if not shutil.which(self.python()):
            return None
        found = subprocess.run([self.python(), "-c", program], capture_output=True, text=True, check=False)
        return found.stdout.strip() or None

    def server(self, model: Path, tp_size: int) -> AbstractContextManager[str]:
        command = [self.python(), "-m", *self.command.split(), str(model), self.tp_flag, str(tp_size)]
        # It finds its own libraries, which those that were found for Baton may not suit.
        own_libraries = {"LD_LIBRARY_PATH": os.environ.get("GIVEN_LIBRARY_PATH", "")}
        environment = ENVIRONMENT | dict(os.environ) | own_libraries
        return peer_server(command + self.setting("FLAGS", "").split(), environment, START_SECONDS)


PEERS = (
    Peer("SGLang", "sglang", "sglang.launch_server --model-path", "--tp-size"),
    Peer("vLLM", "vllm", "vllm.entrypoints.cli.main serve", "--tensor-parallel-size"),
)
