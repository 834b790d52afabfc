"""Starts each of the servers that are compared, and sends it loads."""

import argparse
import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from servers import LLAMA_GREEDY, bench_serve, llama_server, server, stop

from .setup import LAYOUTS, OPENVINO, PEER, BenchError, Json, Settings, Setup

# Every answer repeats one plain token. Both servers hold back a token that is part of a character, which would look
# like a long gap.
BODY = {"logit_bias": {"1000": 100}}


@dataclass(frozen=True)
class Contender:
    name: str
    url: str
    setup: Setup

    def report(self, flags: str, seed: int) -> Json:
        body = json.dumps(BODY | (LLAMA_GREEDY if self.name == PEER else {}))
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


@dataclass(frozen=True)
class OpenVino(Contender):
    """OpenVINO GenAI has no server. It runs in a process that takes each load on standard input."""

    process: subprocess.Popen[str]

    def report(self, flags: str, seed: int) -> Json:
        print(f"{flags} --seed {seed}", file=self.process.stdin, flush=True)
        if not (line := self.process.stdout and self.process.stdout.readline()):
            raise BenchError("OpenVINO's process has ended")
        return dict(json.loads(line))


@contextmanager
def running(setup: Setup, name: str, fixed: str, settings: Settings) -> Iterator[Contender]:
    """A warm server on loopback. In `fixed`, `{folder}` stands for an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        tuned = " ".join(choice for setting, choice in settings.items() if setting != "weights")
        flags = shlex.split(f"{fixed.format(folder=shlex.quote(folder))} {tuned}")
        with started(setup, name, settings.get("weights"), flags) as contender:
            contender.cold_run("--requests 1 --input-tokens 48 --output-tokens 4", seed=0)
            yield contender


@contextmanager
def started(setup: Setup, name: str, weights: str | None, flags: list[str]) -> Iterator[Contender]:
    """Without `weights`, it serves the model's own checkpoint."""
    model_path = str(setup.gguf(weights)) if weights else setup.model.hub_name
    if name == OPENVINO:
        script, folder = Path(__file__).with_name("openvino_loads.py"), setup.openvino_model(str(weights))
        command = [setup.openvino_python, str(script), str(folder), *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield OpenVino(name, "", setup, process)
            finally:
                stop(process)
    elif name == PEER:
        with llama_server(setup.llama_server, "-m", model_path, *flags) as url:
            yield Contender(name, url, setup)
    else:
        args = argparse.Namespace(baton=setup.baton, model_path=model_path)
        kernels = [f"--cpu-kernels={setup.cpu_kernels}"] if setup.cpu_kernels else []
        with server(args, "up", "--device=cpu", *LAYOUTS[name], *kernels, *flags) as url:
            yield Contender(name, url, setup)
