#!/usr/bin/env python3
"""Measure how far quantized weights and KV move a model's predictions: the mean KL divergence from transformers in f32.

A text is cut into chunks of 512 tokens, and the second half of each is scored. At each position the divergence is taken over
129 outcomes: the 128 tokens that the engine finds likeliest, and all the others together. That is as much as the API tells,
so llama.cpp's logits, which llama-perplexity writes to a file, are cut down in the same way.

example:
  pip install torch transformers
  bench/divergence.py --model-path FOLDER --gguf-folder target/peer --llama-perplexity target/peer/build/bin/llama-perplexity
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from servers import (
    ROOT,
    THREADS,
    DidNotStart,
    call,
    gguf_path,
    make_parser,
    markdown,
    positive,
    server,
)

CHUNK_TOKENS, TOP = 512, 128
# The positions whose predictions are scored. They are the ones that llama-perplexity keeps.
SCORED = slice(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
# The other tokens' share is found by subtraction, which cannot resolve less than this.
LEAST_REST = 1e-6

# For each row: the type of the GGUF file that both engines load, or None for the checkpoint; and Baton's flags.
ROWS: dict[str, tuple[str | None, str]] = {
    "16-bit": (None, ""),
    "Q8_0": ("Q8_0", ""),
    "Q4_0": ("Q4_0", ""),
    "Q4_K_M": ("Q4_K_M", ""),
    "int8": (None, "--quantization int8"),
    "int4": (None, "--quantization int4"),
    "fp8": (None, "--quantization fp8"),
    "kv-int8": (None, "--kv-cache-dtype int8"),
    "kv-fp8_e4m3": (None, "--kv-cache-dtype fp8_e4m3"),
}
# For each scored position, the ids of the likeliest tokens and their logprobs.
Predictions = tuple[np.ndarray, np.ndarray]


def manual_prose() -> str:
    """The plain paragraphs of Baton's own manual, without their links."""
    pages = (
        re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL) for page in sorted((ROOT / "docs").rglob("*.md"))
    )
    paragraphs = (" ".join(paragraph.split()) for page in pages for paragraph in page.split("\n\n"))
    return re.sub(r"\[(.*?)\]\(.*?\)", r"\1", "\n\n".join(it for it in paragraphs if len(it) > 300 and it[0].isalpha()))


def reference_logprobs(model_path: str, chunks: np.ndarray) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    with torch.inference_mode():
        rows = [model(torch.from_numpy(chunk)[None]).logits[0, SCORED].log_softmax(-1).numpy() for chunk in chunks]
    return np.concatenate(rows)


def from_baton(baton: str, model_path: str, flags: str, chunks: np.ndarray) -> Predictions:
    entries = []
    with server(
        argparse.Namespace(baton=baton, model_path=model_path), "decode", "--device=cpu", *shlex.split(flags)
    ) as url:
        for chunk in chunks:
            body = {"input_ids": chunk.tolist(), "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
            body |= {"logprob_start_len": SCORED.start + 1, "top_logprobs_num": TOP}
            entries += json.loads(call(f"{url}/generate", body))["meta_info"]["input_top_logprobs"]
    return np.array([[it[1] for it in row] for row in entries]), np.array([[it[0] for it in row] for row in entries])


def from_llama(program: str, gguf: Path, text: str, chunks: np.ndarray) -> Predictions:
    with tempfile.TemporaryDirectory() as folder:
        source, logits = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text)
        command = [program, "-m", str(gguf), "-f", str(source), "--kl-divergence-base", str(logits), "--no-escape"]
        command += f"-c {CHUNK_TOKENS} -b {CHUNK_TOKENS} --chunks {len(chunks)} -t {THREADS}".split()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise ChildProcessError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        # After 8 bytes of magic come the chunk's size, the vocabulary's, the number of chunks, and the tokens.
        _, vocabulary, _, *tokens = np.fromfile(logits, np.int32, 3 + chunks.size, offset=8)
        if tokens != chunks.ravel().tolist():
            raise ChildProcessError("llama.cpp has tokenized the text differently")
        rows = np.fromfile(logits, np.uint16, offset=20 + 4 * chunks.size).reshape(-1, 4 + vocabulary + vocabulary % 2)
    # A row is a step and a least logprob, as f32, and then each token's number of steps.
    (step, least), steps = rows[:, :4].copy().view(np.float32).T, rows[:, 4 : 4 + vocabulary]
    ids = np.array([np.argpartition(row, -TOP)[-TOP:].copy() for row in steps])
    return ids, least[:, None] + step[:, None].astype(np.float64) * np.take_along_axis(steps, ids, 1)


def divergences(reference: np.ndarray, predictions: Predictions) -> np.ndarray:
    """KL(reference, predictions) at each position, in nats."""
    ids, logprobs = predictions

    def outcomes(top: np.ndarray) -> np.ndarray:
        shares = np.exp(top.astype(np.float64))
        shares = np.column_stack([shares, np.maximum(1 - shares.sum(1), LEAST_REST)])
        return np.asarray(shares / shares.sum(1, keepdims=True))

    expected, found = outcomes(np.take_along_axis(reference, ids, 1)), outcomes(logprobs)
    return np.asarray((expected * np.log(expected / found)).sum(1))


def standard_error(values: np.ndarray) -> float:
    return float(values.std() / np.sqrt(len(values)))


def cells(ours: np.ndarray | None, theirs: np.ndarray | None) -> list[str]:
    means = ["" if it is None else f"{it.mean():.5f} ± {standard_error(it):.5f}" for it in (ours, theirs)]
    if ours is None or theirs is None:
        return [*means, ""]
    ratio = ours.mean() / theirs.mean()
    return [*means, f"{ratio:.2f} ± {standard_error(ours - ratio * theirs) / theirs.mean():.2f}"]


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--llama-perplexity", metavar="PROGRAM", help="without it, only Baton is measured")
    add("--gguf-folder", type=Path, default=ROOT / "target/peer", metavar="FOLDER", help="has MODEL-TYPE.gguf")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--text", type=Path, metavar="FILE", help="by default, the prose of docs/")
    add("--chunks", type=positive, default=8)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else manual_prose()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model_path)(text, verbose=False)["input_ids"]
    if len(tokens) < max(args.chunks, 2) * CHUNK_TOKENS:
        parser.error(f"the text has only {len(tokens)} tokens")
    chunks = np.array(tokens[: args.chunks * CHUNK_TOKENS]).reshape(args.chunks, CHUNK_TOKENS)
    reference, lines, failures = reference_logprobs(args.model_path, chunks), [], []
    for name in args.rows:
        (weights, flags), ours, theirs = ROWS[name], None, None
        gguf = gguf_path(args.gguf_folder, Path(args.model_path).name, weights) if weights else None
        try:
            if gguf and args.llama_perplexity:
                theirs = divergences(reference, from_llama(args.llama_perplexity, gguf, text, chunks))
            ours = divergences(reference, from_baton(args.baton, str(gguf or args.model_path), flags, chunks))
        except (DidNotStart, OSError) as error:
            failures.append(name)
            print(f"error: {name}: {error}", file=sys.stderr)
        lines.append([f"`{flags}`" if flags else name, *cells(ours, theirs)])
    print(markdown(["Weights or KV", "Baton", "llama.cpp", "Ratio"], lines))
    print(f"\nMean KL divergence in nats over {len(reference):,} positions, with its standard error.")
    if failures:
        sys.exit(f"error: not measured: {', '.join(failures)}")


if __name__ == "__main__":
    main()
