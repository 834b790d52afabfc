"""The rows of the table: what each measures, how each server is started for it, and what is tuned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from . import measures
from .contenders import Contender
from .measures import L1_TOKENS, L2_RATIO
from .setup import (
    CLUSTER,
    FORCED,
    MODELS,
    OPENVINO,
    PEER,
    UNIFIED,
    UNTUNED,
    WEIGHT_TYPES,
    Json,
)

Measure = Callable[[Contender, int], Json]
# The choices for each setting, in the order that the settings are tried.
Axes = dict[str, list[str]]

# One setting, because the best type for KV depends on the kind of attention.
ATTENTION = {"attention": [f"-fa {flash} -ctk {kv} -ctv {kv}" for flash in ("on", "off") for kv in ("f16", "f32")]}
KV_LAYOUT = {"kv_layout": ["--no-kv-unified", "--kv-unified"]}
PEER_CHUNK = {"chunk": ["-b 2048", "-b 128"]}
BASICS = {"weights": WEIGHT_TYPES} | ATTENTION


def chunks(*sizes: int) -> Axes:
    return {"chunk": [f"--chunked-prefill-size {size}" for size in sizes]}


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    measure: Measure
    # The flags that are not tuned, for each server that takes part.
    flags: dict[str, str]
    axes: dict[str, Axes]
    # A cheaper row, whose best settings are where this one's tuning starts.
    starts_from: str | None = None
    tuning_measure: Measure | None = None
    # How many runs a setting gets in tuning. The best counts: noise only slows a run, and a short run feels it most.
    tries: int = 1
    is_lower_better: bool = False
    # It is a search of several runs, so it has its own number of rounds.
    is_search: bool = False


def cold(slots: int, tokens: int, batch: int = 4096) -> dict[str, str]:
    """The peer gets a slot a request, no more context than they need, and no copying of prompts to a host cache."""
    ours = dict.fromkeys([CLUSTER, FORCED, UNIFIED], "")
    return ours | {PEER: f"-np {slots} -c {slots * (tokens + 64)} -b {batch} --cache-ram 0"}


def tiered() -> dict[str, str]:
    """The peer's KV cache has as many tokens as our L1. Its prompt cache, like our L3, has room for everything.

    It reuses a prefix to the token, so we do too.
    """
    ours = f"--max-total-tokens {L1_TOKENS} --hicache-ratio {L2_RATIO} --hicache-storage {{folder}}"
    ours += " --enable-partial-page-reuse"
    return {CLUSTER: ours, UNIFIED: ours, PEER: f"-np 4 -c {L1_TOKENS} --cache-ram 8192"}


DECODE_CONTEXT = max(sum(model.decode_tokens) for model in MODELS.values())
ROWS = {
    "prefill-1024": Row(
        "Prefill, 1,024 tokens",
        "tokens/s",
        partial(measures.prefill, 1024, prompts=6),
        cold(1, 1024),
        {PEER: BASICS | {"batch": [f"-ub {size}" for size in (512, 256, 1024)]}, UNIFIED: chunks(512, 256, 1024)},
        tries=2,
    ),
    "prefill-4096": Row(
        "Prefill, 4,096 tokens",
        "tokens/s",
        partial(measures.prefill, 4096),
        cold(1, 4096),
        {PEER: ATTENTION},
        starts_from="prefill-1024",
    ),
    "decode-1": Row(
        "Decode, one stream", "tokens/s", partial(measures.decode, 1), cold(1, DECODE_CONTEXT), {PEER: BASICS}, tries=2
    ),
    "decode-16": Row(
        "Decode, 16 streams",
        "tokens/s",
        partial(measures.decode, 16),
        cold(16, DECODE_CONTEXT),
        {PEER: BASICS | KV_LAYOUT},
    ),
    "gap": Row(
        "p99 gap of 4 streams beside 1,500-token prompts",
        "ms",
        measures.gap,
        cold(measures.GAP_STREAMS + len(measures.GAP_ARRIVAL_SECONDS), measures.GAP_PROMPT_TOKENS, batch=128)
        | {UNTUNED: ""},
        {PEER: ATTENTION | KV_LAYOUT, UNIFIED: chunks(16, 32)},
        starts_from="prefill-1024",
        is_lower_better=True,
    ),
    "goodput": Row(
        "Goodput, multi-turn",
        "requests/s",
        measures.goodput,
        tiered(),
        {
            PEER: ATTENTION | {"idle_slots": ["--cache-idle-slots", "--no-cache-idle-slots"]} | PEER_CHUNK,
            UNIFIED: chunks(512, 128),
        },
        starts_from="prefill-1024",
        tuning_measure=measures.good_rate,
        tries=2,
        is_search=True,
    ),
}


def headline_rows(weights: list[str]) -> dict[str, Row]:
    """The rows of versus_engines.py, in which the peers are tuned on short answers and choose among `weights`."""
    kv = {"kv": ["--kv u8", "--kv bf16"]}

    def brief(name: str, openvino: Axes, streams: int | None = None) -> Row:
        row = ROWS[name]
        axes = {PEER: row.axes[PEER] | {"weights": weights}, OPENVINO: {"weights": weights} | openvino}
        measure = partial(measures.decode, streams, most_tokens=64) if streams else None
        return replace(row, flags=row.flags | {OPENVINO: ""}, axes=axes, tuning_measure=measure, tries=1)

    return {
        "prefill-1024": replace(
            brief("prefill-1024", {"chunk": ["--chunk 1024", "--chunk 256"]} | kv),
            measure=partial(measures.prefill, 1024),
        ),
        "decode-1": brief("decode-1", kv, streams=1),
        "decode-16": brief("decode-16", kv, streams=16),
    }
