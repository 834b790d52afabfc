"""What the rigs share: processes, calls, waits, installs, namespaces of their own and a steady load.

Rigs import it under any Python 3, with or without a venv, so it needs only the standard library.
"""

import itertools
import json
import os
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
BATON = str(TARGET / "debug/baton")
CHART = ROOT / "deploy/helm/baton"
# It trusts nobody until a rig says so.
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TLS))
INSIDE = "BATON_RIG_INSIDE"
TIMEOUT_SECONDS = 90
CLIENTS = 4
# A real model's first start includes its download.
DOWNLOAD_SECONDS = 600

Process = subprocess.Popen[bytes]


def tiny_model() -> Path:
    """The tests' tiny Llama. Only the first rig needs cargo to make it, and none does after `cargo test`."""
    name = "fixtures/tiny-llama3"
    made, wanted = TARGET / name / "tensors.json", ROOT / name / "tensors.json"
    if not made.exists() or made.read_bytes() != wanted.read_bytes():
        subprocess.check_output(["cargo", "run", "--quiet", "--package=baton-fixtures", made.parent.name], cwd=ROOT)
    return made.parent


MODEL = tiny_model()


def require_assertions() -> None:
    if not __debug__:
        sys.exit("the checks are assertions: unset PYTHONOPTIMIZE")


def forget_proxies() -> None:
    """Unsets proxies for libraries and child processes, which do not use `HTTP`. Call it after any downloads."""
    for variable in [it for it in os.environ if it.lower().endswith("_proxy")]:
        del os.environ[variable]


def run(*command: str | Path, stdin: str | None = None) -> str:
    """Runs a command and returns its output. If it fails, the rig ends and shows the output."""
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def apt(*words: str) -> None:
    sudo = ["sudo"] if os.geteuid() else []
    run(*sudo, "apt-get", "-qq", "update")
    run(*sudo, "apt-get", "-qq", "--yes", "--no-install-recommends", *words)


def install_once(folder: Path, pins: list[str], install: Callable[[], object]) -> None:
    """The stamp is written last, so an interrupted install or a changed pin starts afresh."""
    stamp, wanted = folder / "installed", " ".join(pins)
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        install()
        stamp.write_text(wanted)


def eventually(what: str, holds: Callable[[], object], seconds: float = TIMEOUT_SECONDS, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)


@contextmanager
def running(
    command: Sequence[str],
    stdout: IO[bytes] | int = subprocess.PIPE,
    stderr: IO[bytes] | int | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[str]]:
    """A process that is killed at the end. Its stdin stays open until then, for `--exit-with-stdin`."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=env, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def log_of(command: Sequence[str]) -> Iterator[IO[bytes]]:
    """A named file for its output, which is shown only if a check fails."""
    with tempfile.NamedTemporaryFile() as log:
        try:
            yield log
        except BaseException:
            said = Path(log.name).read_text(errors="replace")
            print(f"--- {' '.join(command)}\n{said[-4000:]}", file=sys.stderr)
            raise


def first_line(process: subprocess.Popen[str], seconds: float) -> str:
    assert process.stdout is not None
    assert select.select([process.stdout], [], [], seconds)[0], f"{process.args!r} did not start in time"
    line: str = process.stdout.readline()
    assert line, f"{process.args!r} did not start\n{process.stderr.read() if process.stderr else ''}"
    return line


def listening(process: subprocess.Popen[str], seconds: float) -> str:
    """The URL that one of Baton's servers prints once it can serve."""
    line = first_line(process, seconds)
    assert line.startswith("listening on "), f"{process.args!r} printed {line!r}"
    return line.split()[-1]


@contextmanager
def real_cluster(baton: str, key: str) -> Iterator[str]:
    """The URL of a cluster that was started with no flag but the port, the key and forced hand-offs."""
    with running([baton, "up", "--port", "0", "--api-key", key, "--handoff", "always"]) as process:
        try:
            url = listening(process, DOWNLOAD_SECONDS)
            # Only now, because the cluster may need a proxy to download the model.
            forget_proxies()
            yield url
        finally:
            process.terminate()
            process.wait(TIMEOUT_SECONDS)
    assert process.returncode == 0, f"baton up ended with {process.returncode}"


class Rig:
    """Processes that end with it. Their logs are shown if it fails."""

    def __init__(self, stack: ExitStack, scratch: Path) -> None:
        self.stack, self.scratch = stack, scratch
        self.needed: dict[str, Process] = {}

    def start(self, name: str, *command: str | Path, env: Mapping[str, str] | None = None) -> Process:
        with (self.scratch / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.needed[name] = process
        return process

    def terminate(self, name: str) -> Process:
        process = self.needed.pop(name)
        process.terminate()
        return process

    def until(self, what: str, holds: Callable[[], object]) -> None:
        def holds_while_all_run() -> bool:
            if holds():
                return True
            ended = [name for name, process in self.needed.items() if process.poll() is not None]
            assert not ended, f"{ended} ended before {what}"
            return False

        eventually(what, holds_while_all_run, pause=0.1)


def main(install: Callable[[], None], check: Callable[[Rig], None]) -> None:
    """Installs, and then checks in new network and mount namespaces, where every port is free and nothing leads out."""
    require_assertions()
    if INSIDE not in os.environ:
        assert os.access(BATON, os.X_OK), f"there is no {BATON}; run `cargo build`"
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        if not shutil.which("ip"):
            apt("install", "iproute2")
        install()
        unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, INSIDE: "1"})
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a new network namespace"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    forget_proxies()
    for variable in [it for it in os.environ if it.startswith("BATON_")]:
        del os.environ[variable]
    run("ip", "link", "set", "lo", "up")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with ExitStack() as stack:
                check(Rig(stack, Path(scratch)))
        except BaseException:
            for log in sorted(Path(scratch).glob("*.log")):
                print(f"--- {log.stem}", *log.read_text().splitlines()[-12:], sep="\n", file=sys.stderr)
            raise


def respond(
    url: str, body: object, key: str | None, seconds: float, content_type: str | None = None
) -> Any:
    """The unread reply, whatever its status. Without `content_type` the JSON is labelled as a form, as by `curl -d`."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    headers |= {"Content-Type": content_type} if content_type else {}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    try:
        return HTTP.open(request, timeout=seconds)
    except urllib.error.HTTPError as error:
        return error


def call(url: str, body: object = None, key: str | None = None, seconds: float = TIMEOUT_SECONDS) -> tuple[int, Any]:
    """The status and the JSON or text of the reply. The status is 0 if nothing listens."""
    try:
        response = respond(url, body, key, seconds)
    except OSError as error:
        return 0, str(error)
    with response:
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers.get_content_type() else text


def ask(url: str, body: object = None, key: str | None = None, seconds: float = TIMEOUT_SECONDS) -> Any:
    """The JSON or text of a reply that must be a success."""
    status, reply = call(url, body, key, seconds)
    assert status == 200, (url, status, reply)
    return reply


def generate(url: str, seed: int, key: str | None = None) -> Any:
    """The `meta_info` of an answer, which must come."""
    prompt = [3 + (seed * 101 + at * at) % 317 for at in range(100)]
    params = {"max_new_tokens": 96, "temperature": 0.8, "sampling_seed": seed, "ignore_eos": True}
    status, reply = call(
        f"{url}/generate", {"input_ids": prompt, "sampling_params": params, "return_logprob": True}, key
    )
    assert status == 200 and len(reply["meta_info"]["output_token_logprobs"]) == 96, (status, reply)
    return reply["meta_info"]


@contextmanager
def load(send: Callable[[int], object]) -> Iterator[None]:
    """Keeps several clients calling `send` with rising numbers. The first failure is raised at the end."""
    stop, numbers = threading.Event(), itertools.count()

    def client() -> None:
        while not stop.is_set():
            send(next(numbers))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            stop.set()
            for it in clients:
                it.result()
