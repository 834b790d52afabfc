"""The checks of ci/sglang-tools that run SGLang's benchmark and its determinism test."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from cluster_rig import MODEL
from sglang_rig import (
    CPU,
    PYTHON,
    TIMEOUT_SECONDS,
    VENV,
    Cluster,
    baton,
    call,
    workers,
)


def tool(scratch: Path, *arguments: str) -> str:
    """The output of one of SGLang's tools. They keep files in the home folder."""
    variables = os.environ | {"HOME": str(scratch), "PYTHONUTF8": "1"}
    done = subprocess.run(
        [PYTHON, *arguments], cwd=scratch, env=variables, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
    )
    assert done.returncode == 0, (arguments, done.stdout[-2000:], done.stderr[-2000:])
    return done.stdout.decode()


def bench_serving_completes_its_shared_prefix_load_from_the_cache(cluster: Cluster, scratch: Path) -> None:
    groups, each, prefix_tokens, output_tokens = 3, 8, 256, 16
    sizes = {"num-groups": groups, "prompts-per-group": each, "system-prompt-len": prefix_tokens}
    sizes |= {"question-len": 16, "output-len": output_tokens}
    for backend, router in [("sglang", cluster.theirs), ("sglang-oai", cluster.ours)]:
        assert call(f"{router}/flush_cache", {})[0] == 200
        report, before = scratch / f"{backend}.json", cluster.total("computed_tokens")
        command = [str(VENV / "bench_serving.py"), "--backend", backend, "--base-url", router, "--model", str(MODEL)]
        command += ["--dataset-name", "generated-shared-prefix", *(f"--gsp-{it}={size}" for it, size in sizes.items())]
        tool(scratch, *command, "--max-concurrency", "4", "--output-details", "--output-file", str(report))
        result = json.loads(report.read_text())
        assert result["completed"] == groups * each and not any(result["errors"]), result["errors"]
        assert result["output_lens"] == [output_tokens] * groups * each, result["output_lens"]
        computed = cluster.total("computed_tokens") - before
        assert computed < result["total_input_tokens"] / 2, (computed, result["total_input_tokens"])


def model_variant(folder: Path, vocabulary: int, is_altered: bool) -> Path:
    """The tiny model with a longer context, and its vocabulary's rows repeated. An altered one has other values."""
    shutil.copytree(MODEL, folder)
    config = json.loads((MODEL / "config.json").read_text())
    config |= {"max_position_embeddings": 8192, "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config))
    file = (MODEL / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    tensors, data = json.loads(file[8:start]), bytearray()
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        values = file[start:][slice(*tensor["data_offsets"])]
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            values *= vocabulary // tensor["shape"][0]
            tensor["shape"][0] = vocabulary
        if is_altered and name.endswith("v_proj.weight"):
            values = values[2:] + values[:2]
        tensor["data_offsets"] = [len(data), len(data) + len(values)]
        data += values
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    return folder


def is_deterministic(scratch: Path, url: str, mode: str, trials: int) -> bool:
    """The verdict of `test_deterministic`, which exits with 0 whatever it finds."""
    command = ["-m", "sglang.test.test_deterministic", "--host", "127.0.0.1", "--port", url.rsplit(":", 1)[1]]
    command += ["--test-mode", mode, "--n-trials", str(trials), "--max-new-tokens", "16", "--return-logprob"]
    # `prefix` draws its four prompts at random, and one that it never draws would fail it.
    output = tool(scratch, *command, "--n-start", "64")
    pattern, count, good = {
        "single": (r"Unique samples: (\d+)", 1, {"1"}),
        "prefix": (r"(?:Unique samples: |[✓✗]{3} )(\d+|Logprobs are|Some)", 5, {"1", "Logprobs are"}),
        "radix_cache": (r"TEST (PASSED|FAILED)", 1, {"PASSED"}),
        "p_vs_d": (r"([✅❌]) (?:Token|Logprobs) ", trials * (trials + 1), {"✅"}),
    }[mode]
    verdicts = re.findall(pattern, output)
    assert len(verdicts) == count, output
    return set(verdicts) <= good


def the_determinism_test_passes_in_every_mode_and_fails_on_mixed_weights(scratch: Path) -> None:
    # `radix_cache` sends ids up to 50,000. The others compare text, which only the first 320 have.
    for vocabulary, modes in [(320, {"single": 8, "prefix": 2, "p_vs_d": 4}), (320 * 157, {"radix_cache": 1})]:
        model, altered = (model_variant(scratch / f"{vocabulary}-{it}", vocabulary, it) for it in (False, True))
        with (
            baton("baton-prefill", *CPU, "--model-path", str(model)) as prefill,
            baton("baton-decode", *CPU, "--model-path", str(model)) as decode,
            baton("baton-decode", *CPU, "--model-path", str(altered)) as other,
            baton("baton", "route", "--port=0", "--handoff=always", "--prefill", prefill, "--decode", decode) as sound,
            baton("baton", "route", "--port=0", "--policy=round_robin", "--decode", decode, "--decode", other) as mixed,
        ):
            for mode, trials in modes.items():
                before = workers(decode)[0]["totals"]["transferred_tokens"]
                assert is_deterministic(scratch, sound, mode, trials), mode
                assert workers(decode)[0]["totals"]["transferred_tokens"] > before, mode
                # One batch keeps to one set of weights, and these two modes send one in each trial.
                assert not is_deterministic(scratch, mixed, mode, 2 if mode in ("single", "prefix") else 1), mode
