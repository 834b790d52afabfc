"""Starts each of the servers that are compared, and sends it loads."""

import argparse
import json
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from servers import TIMEOUT_SECONDS, bench_serve, call, server, stop

from .setup import PEER, THREADS, UNIFIED, BenchError, Json, Settings, Setup

# Every answer repeats one plain token. Both servers hold back a token that is part of a character, which would look
# like a long gap.
BODY = {"logit_bias": {"1000": 100}}
# llama-server's cheapest way to be greedy.
PEER_BODY = {"samplers": ["top_k"], "top_k": 1}


@dataclass(frozen=True)
class Contender:
    name: str
    url: str
    setup: Setup

    def report(self, flags: str, seed: int) -> Json:
        body = json.dumps(BODY | (PEER_BODY if self.name == PEER else {}))
        return bench_serve(self.setup.baton, self.url, f"--extra-body={body}", f"--seed={seed}", *shlex.split(flags))

    def cold_run(self, flags: str, seed: int) -> Json:
        """A run in which every request was computed whole."""
        run: Json = self.report(flags, seed)["runs"][0]
        # Random prompts may share a first token by chance.
        is_cached = any(it["cached_tokens"] is None or it["cached_tokens"] > 1 for it in run["timelines"])
        if run["failed"] or run["short"] or is_cached:
            facts = {name: run[name] for name in ("failures", "short", "hit_rate")}
            raise BenchError(f"{self.name} did not compute every request whole: {facts}")
        return run


@contextmanager
def running(setup: Setup, name: str, fixed: str, settings: Settings) -> Iterator[Contender]:
    """A warm server on loopback. In `fixed`, `{folder}` stands for an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        tuned = " ".join(choice for setting, choice in settings.items() if setting != "weights")
        flags = shlex.split(f"{fixed.format(folder=shlex.quote(folder))} {tuned}")
        if name == PEER:
            process = peer([setup.llama_server, "-m", str(setup.gguf(settings["weights"])), *flags])
        else:
            args = argparse.Namespace(baton=setup.baton, model_path=f"{setup.model.owner}/{setup.model.name}")
            process = server(args, "up", "--device=cpu", f"--prefill={0 if name == UNIFIED else 1}", *flags)
        with process as url:
            contender = Contender(name, url, setup)
            contender.cold_run("--requests 1 --input-tokens 48 --output-tokens 4", seed=0)
            yield contender


@contextmanager
def peer(command: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, *f"-t {THREADS} -tb {THREADS} --no-webui --host 127.0.0.1 --port {port}".split()]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = log.read()[-2000:].decode(errors="replace")
                    raise BenchError(f"{shlex.join(command)} did not start:\n{tail}")
                time.sleep(0.05)
            yield url
        finally:
            stop(process)


def is_healthy(url: str) -> bool:
    try:
        call(f"{url}/health", timeout=5)
    except OSError:
        return False
    return True
