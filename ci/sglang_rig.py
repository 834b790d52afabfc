"""What the checks of ci/sglang-tools need: SGLang's venv, and Baton's workers behind both routers."""

import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cluster_rig
from cluster_rig import TARGET, install_once, listening, log_of, respond, running

VENV = TARGET / "sglang-venv"
PYTHON = str(VENV / "bin/python")
PACKAGES = [
    "sglang-router==0.3.2",
    "aiohttp==3.14.5",
    "datasets==5.2.0",
    "jinja2==3.1.6",
    "msgspec==0.23.0",
    "numpy==2.4.6",
    "pillow==13.0.0",
    "pybase64==1.5.3",
    "requests==2.34.2",
    "transformers==5.27.1",
]
# Both come without their dependencies. Later versions of the benchmark import torch.
BENCHMARK_VERSION, TEST_VERSION = "0.5.5", "1.0.1"
# Long enough that it only turns a hang into a failure.
TIMEOUT_SECONDS = 120
CPU = ["--port", "0", "--device", "cpu", "--threads", "1", "--disaggregation-bootstrap-port", "0"]
KEYS = {"acme": "the-key-of-tenant-acme", "globex": "the-key-of-tenant-globex"}

Json = dict[str, Any]
eventually = partial(cluster_rig.eventually, seconds=TIMEOUT_SECONDS)


def create_venv() -> None:
    subprocess.run([sys.executable, "-m", "venv", "--clear", str(VENV)], check=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, *PACKAGES], check=True)
    subprocess.run([*pip, "--no-deps", f"sglang=={TEST_VERSION}"], check=True)
    subprocess.run([*pip, "--no-deps", "--target", str(VENV / "benchmark"), f"sglang=={BENCHMARK_VERSION}"], check=True)
    # By itself, so that its neighbours do not shadow the standard library.
    (VENV / "benchmark/sglang/bench_serving.py").rename(VENV / "bench_serving.py")
    shutil.rmtree(VENV / "benchmark")


def install() -> None:
    # A venv works only where it was made, and with the Python that made it.
    install_once(VENV, [str(VENV), sys.version, *PACKAGES, BENCHMARK_VERSION, TEST_VERSION], create_venv)


def send(url: str, body: Json | None = None, key: str | None = None) -> Any:
    """The unread reply. SGLang's router takes only a body that is labelled as JSON."""
    return respond(url, body, key, TIMEOUT_SECONDS, "application/json")


def call(url: str, body: Json | None = None, key: str | None = None) -> tuple[int, str]:
    with send(url, body, key) as response:
        return response.status, response.read().decode()


def ask(url: str, body: Json | None = None, key: str | None = None) -> Any:
    """A reply that must be a success, or the list of its events."""
    status, text = call(url, body, key)
    assert status == 200, (url, status, text)
    if not (body and body.get("stream")):
        return json.loads(text)
    *events, last = text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]", text
    return [json.loads(event.removeprefix("data: ")) for event in events]


@contextmanager
def baton(program: str, *arguments: str) -> Iterator[str]:
    """The URL of one of Baton's servers, once all its workers are healthy."""
    command = [str(TARGET / "debug" / program), *arguments]
    with log_of(command) as log, running(command, stderr=log) as process:
        url = listening(process, TIMEOUT_SECONDS)
        eventually("it is healthy", lambda: all(worker["healthy"] for worker in workers(url)))
        yield url


def workers(url: str) -> list[Json]:
    return list(ask(f"{url}/status", key=KEYS["acme"])["workers"])


def free_ports(count: int) -> list[str]:
    with ExitStack() as stack:
        return [str(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]) for _ in range(count)]


@contextmanager
def sglang_router(prefill: str, decode: str) -> Iterator[str]:
    port, metrics_port = free_ports(2)
    bootstrap_port = workers(prefill)[0]["control"].rsplit(":", 1)[1]
    command = [PYTHON, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--prefill", prefill, bootstrap_port, "--decode", decode, "--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    command += ["--worker-startup-check-interval", "1", "--disable-circuit-breaker"]
    with log_of(command) as log, running(command, stdout=log, stderr=log) as process:
        url = f"http://127.0.0.1:{port}"

        def is_ready() -> bool:
            assert process.poll() is None, "sglang-router ended"
            try:
                return call(f"{url}/readiness")[0] == 200
            except OSError:
                return False

        eventually("sglang-router has both workers", is_ready)
        yield url


@dataclass
class Cluster:
    """Two workers, behind Baton's router and SGLang's at once."""

    prefill: str
    decode: str
    ours: str
    theirs: str

    def total(self, name: str) -> int:
        """The sum of a counter over both workers, once they are idle."""
        eventually("it is idle", lambda: not any(it["requests"] or it["rooms"] for it in workers(self.ours)))
        return sum(worker["totals"][name] for worker in workers(self.ours))


@contextmanager
def cluster(model: Path, *keys: str) -> Iterator[Cluster]:
    """`keys` are flags for the workers and for Baton's router."""
    common = [*CPU, "--model-path", str(model), *keys]
    with (
        baton("baton-prefill", *common, "--disaggregation-mode", "prefill") as prefill,
        baton("baton-decode", *common, "--disaggregation-mode", "decode") as decode,
        baton(
            "baton", "route", "--port=0", "--handoff=always", "--prefill", prefill, "--decode", decode, *keys
        ) as ours,
        sglang_router(prefill, decode) as theirs,
    ):
        yield Cluster(prefill, decode, ours, theirs)
