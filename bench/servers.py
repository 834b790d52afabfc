"""Starts Baton's servers and its peers' for a benchmark, and talks to them."""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[1]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Ordinary tokens in SmolLM2's vocabulary and in any larger one.
TOKEN_IDS = range(1000, 30000)
PAGE_TOKENS = 16
TIMEOUT_SECONDS = 120
STOP_SECONDS = 30
THREADS = len(os.sched_getaffinity(0))
# The fields that are llama-server's cheapest way to be greedy.
LLAMA_GREEDY = {"samplers": ["top_k"], "top_k": 1}


class DidNotStart(SystemExit):
    """A server ended before it could serve. Unless this is caught, the script ends with the message."""


def stop_servers_on_sigterm() -> None:
    """Makes the script leave by the normal path, which stops its servers."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def tiny_model() -> str:
    """Makes the tests' tiny Llama, and gives its folder."""
    command = ["cargo", "run", "--quiet", "--package=baton-fixtures", "tiny-llama3"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def gguf_path(folder: Path, model: str, weights: str) -> Path:
    return folder / f"{model}-{weights}.gguf"


def make_parser(description: str | None, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", default=str(ROOT / "target/release/baton"))
    parser.add_argument("--model-path", default=model)
    return parser


@contextmanager
def server(args: argparse.Namespace, command: str, *flags: str, log: IO[bytes] | None = None) -> Iterator[str]:
    """Runs `baton COMMAND`, and gives its URL. It logs to standard error, or to the named file `log`.

    It drafts nothing unless `flags` say so, because a benchmark's answers repeat themselves as real ones do not.
    """
    words = [args.baton, command, f"--model-path={args.model_path}", "--port=0", "--disaggregation-bootstrap-port=0"]
    words += [f"--page-size={PAGE_TOKENS}", "--log-level=warn", *flags]
    if not any(flag.startswith("--speculative-algorithm") for flag in flags):
        words.append("--speculative-algorithm=none")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            if not line.startswith("listening on "):
                said = f"\n{Path(log.name).read_text()}" if log else ""
                raise DidNotStart(f"`baton {command}` did not start{said}")
            url = line.split()[-1]
            # Ask for its health, as a readiness probe would. That makes the server load its tokenizer.
            call(f"{url}/health")
            yield url
        finally:
            stop(process)


def llama_server(program: str, *flags: str) -> AbstractContextManager[str]:
    """Runs llama-server with a thread for each core, and gives its URL."""
    return peer_server([program, *flags, *f"-t {THREADS} -tb {THREADS} --no-webui".split()])


@contextmanager
def peer_server(command: list[str], env: dict[str, str] | None = None, seconds: float = TIMEOUT_SECONDS) -> Iterator[str]:
    """Runs another project's server on loopback, and gives its URL. It has `seconds` to start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
        try:
            deadline = time.monotonic() + seconds
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = log.read()[-2000:].decode(errors="replace")
                    raise DidNotStart(f"{shlex.join(command)} did not start:\n{tail}")
                time.sleep(0.01)
            yield url
        finally:
            stop(process)


def is_healthy(url: str) -> bool:
    try:
        call(f"{url}/health", timeout=5)
    except OSError:
        return False
    return True


def stop(process: subprocess.Popen[Any], seconds: float = STOP_SECONDS) -> None:
    """Asks it to end, and kills it if it has not in time. llama-server can hang on its way out."""
    process.terminate()
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        print(f"warning: killed {process.args!r}, which had not ended {seconds} s after SIGTERM", file=sys.stderr)
        process.kill()
        process.wait()


def call(url: str, body: object = None, timeout: float = TIMEOUT_SECONDS) -> str:
    data = None if body is None else json.dumps(body).encode()
    with HTTP.open(
        urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=timeout
    ) as response:
        return str(response.read().decode())


def bench_serve(baton: str, url: str, *flags: str) -> dict[str, Any]:
    """The report of `baton bench serve`, with each request's times. The caller judges failed requests."""
    command = [baton, "bench", "serve", f"--url={url}", "--json", "--timelines", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise ChildProcessError(f"`baton bench serve` gave no report: {done.stderr.strip()}")
    return dict(json.loads(done.stdout))


def processes(url: str) -> dict[str, Path]:
    """The /proc folders of the router and the workers of a `baton up`, by name."""
    workers = json.loads(call(f"{url}/status"))["workers"]
    folders = {f"{worker['role']} {at}": Path(f"/proc/{worker['pid']}") for at, worker in enumerate(workers)}
    parent = status_field(next(iter(folders.values())), "PPid")
    return {"router": Path(f"/proc/{parent}"), **folders}


def status_field(process: Path, name: str) -> int:
    """Sizes are in KiB."""
    return int((process / "status").read_text().split(f"\n{name}:")[1].split()[0])


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
