"""The table of features. A new feature adds a row: a name, a server and a load."""

from dataclasses import dataclass, replace
from typing import Any

from servers import ROOT
from versus.setup import Json

from .loads import CHAT, COMPLETIONS, GENERATE, TOKENIZE, Load

# The weights that --weights chooses, and the checkpoint's own, for which llama-server has the bf16 file.
CHOSEN, SIXTEEN_BIT = "chosen", "16-bit"


def slots(count: int, tokens: int, flags: str = "--cache-ram 0") -> str:
    """llama-server's flags for so many requests of so many tokens."""
    return f"-np {count} -c {count * tokens} -fa on {flags}"


@dataclass(frozen=True)
class Server:
    """How both servers are started. Rows that have equal ones share the processes."""

    # One of `MODELS`, or a tiny checkpoint of the tests.
    model: str = "135M"
    # The type of a GGUF file, or one of the two above.
    weights: str = CHOSEN
    prefill_workers: int = 0
    # `{folder}` stands for an empty one.
    flags: str = "--max-total-tokens 12288"
    # None if llama-server has nothing like it.
    peer_flags: str | None = slots(1, 4352)

    def with_flags(self, flags: str, peer_flags: str | None = None) -> "Server":
        both = None if peer_flags is None else f"{self.peer_flags} {peer_flags}"
        return replace(self, flags=f"{self.flags} {flags}", peer_flags=both)


@dataclass(frozen=True)
class Row:
    name: str
    server: Server
    # None times the server's start.
    load: Load | None
    # The same load without the feature. The two take turns on Baton, which gives the feature's cost.
    plain: Load | None = None


def feature(name: str, server: Server, plain: Load, **changes: Any) -> Row:
    return Row(name, server, replace(plain, **changes), plain)


def prefill_and_decode(name: str, server: Server, prompt: int = 512, answer: int = 64) -> list[Row]:
    return [
        Row(f"{name}/prefill-{prompt}", server, prefill(prompt)),
        # Both servers have all but the last token of this prompt cached.
        Row(f"{name}/stream", server, Load(COMPLETIONS, prompt=17, cycle=1, answer=answer)),
    ]


def prefill(tokens: int, requests: int = 1) -> Load:
    return Load(COMPLETIONS, is_streamed=False, prompt=tokens, answer=1, requests=requests)


def cached(shows: str, cycle: int = 2) -> Load:
    """First tokens after prompts of 1,025 tokens, which come from where `shows` says."""
    load = Load(GENERATE, is_streamed=False, prompt=1025, answer=1, requests=4, cycle=cycle)
    return replace(load, shows=rf'"{shows}":\d{{3}}', peer_shows=r'"cached_tokens":\d{3}')


def schema(items: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "cities", "schema": items}}}


def cities(least: int = 60) -> Json:
    """A schema that no answer here is long enough to complete."""
    types = {"name": "string", "country": "string", "population": "integer", "coastal": "boolean"}
    properties = {name: {"type": kind} for name, kind in types.items()}
    city = {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}
    listing = {"type": "array", "items": city, "minItems": least}
    return {"type": "object", "properties": {"cities": listing}, "required": ["cities"], "additionalProperties": False}


def new_schema(number: int) -> Json:
    items = cities(3)
    items["properties"][f"note_{number}"] = {"type": "string"}
    return schema(items)


ONE = Server()
MANY = Server(peer_flags=slots(16, 640))
LARGE = Server("1.7B", "Q4_K_M", flags="--max-total-tokens 1024", peer_flags=slots(1, 512))
KV_INT8 = ONE.with_flags("--kv-cache-dtype int8", "-ctk q8_0 -ctv q8_0")
KV_FP8 = ONE.with_flags("--kv-cache-dtype fp8_e4m3")
# A chat template that has tools, which SmolLM2's own has not. llama-server makes no call with this model, even if one is required.
WITH_TOOLS = ONE.with_flags(f"--chat-template '{ROOT / 'fixtures/templates/tagged.jinja'}'")
# L1 holds one prompt of `cached`, so each of two pushes the other out.
SMALL_L1 = "--max-total-tokens 1056"

STREAM, NATIVE = Load(), Load(GENERATE)
STREAMS = Load(clients=16, answer=48)
SHORT_ANSWERS = Load(is_streamed=False, answer=12, requests=8)
LONG_CONTEXT = Load(COMPLETIONS, prompt=4096, cycle=1, answer=64)

NUCLEUS: Json = {"temperature": 0.8, "top_p": 0.95}
# llama-server filters by top-k and min-p unless it is told not to.
UNFILTERED: Json = {"top_k": 0, "min_p": 0}
PENALTIES: Json = {
    "fields": {"frequency_penalty": 0.3, "presence_penalty": 0.2},
    "ours": {"repetition_penalty": 1.1},
    "theirs": {"repeat_penalty": 1.1, "repeat_last_n": 4352, "samplers": ["penalties", "top_k"]},
}
TOP_20: Json = {"fields": {"logprobs": True, "top_logprobs": 20}, "shows": "top_logprobs", "peer_shows": "top_logprobs"}
NATIVE_TOP_20: Json = {
    "ours": {"return_logprob": True, "top_logprobs_num": 20},
    "theirs": {"logprobs": 20},
    "shows": "top_logprobs",
}
CHOSEN_100: Json = {
    "ours": {"return_logprob": True, "token_ids_logprob": list(range(100))},
    "theirs": None,
    "shows": "token_ids_logprobs",
}
ECHO: Json = {"fields": {"echo": True, "logprobs": 5}, "theirs": None, "shows": "token_logprobs"}
# llama-server refuses `ignore_eos` with a grammar.
MAY_END: Json = {"ignore_eos": False}
SCHEMA: Json = {"fields": schema(cities()), "theirs": MAY_END, "shows": "population", "peer_shows": "population"}
SENTENCES: Json = {
    "ours": {"regex": r"([A-Z][a-z]+( [a-z]+){3,9}\. ){60}"},
    "theirs": MAY_END | {"grammar": 'root ::= sentence{60}\nsentence ::= [A-Z] [a-z]+ (" " [a-z]+){3,9} ". "'},
}
TOOL: Json = {"type": "function", "function": {"name": "save", "description": "Saves cities.", "parameters": cities()}}
TINY_MODELS = sorted(listing.parent.name for listing in (ROOT / "fixtures").glob("*/tensors.json"))

ROWS = [
    Row("start/135M", ONE, None),
    Row("api/chat-streamed", ONE, STREAM),
    Row("api/chat-whole", ONE, Load(is_streamed=False)),
    Row("api/completions-streamed", ONE, Load(COMPLETIONS)),
    Row("api/completions-whole", ONE, Load(COMPLETIONS, is_streamed=False)),
    Row("api/generate-streamed", ONE, NATIVE),
    Row("api/generate-whole", ONE, Load(GENERATE, is_streamed=False)),
    Row("api/one-token-x16", ONE, Load(CHAT, is_streamed=False, answer=1, requests=16)),
    Row("api/tokenize-100B-x16", ONE, Load(TOKENIZE, prompt=1, requests=16)),
    Row("api/tokenize-20KB", ONE, Load(TOKENIZE, prompt=200)),
    Row("api/16-streams", MANY, STREAMS),
    Row("context/prefill-32-x8", ONE, prefill(32, requests=8)),
    Row("context/prefill-1024", ONE, prefill(1024)),
    Row("context/prefill-4096", ONE, prefill(4096)),
    Row("context/stream-after-4096", ONE, LONG_CONTEXT),
    feature("sampling/penalties-after-4096", ONE, LONG_CONTEXT, **PENALTIES),
    feature("sampling/penalties", ONE, STREAM, **PENALTIES),
    feature("sampling/top-p", ONE, STREAM, fields=NUCLEUS, theirs=UNFILTERED),
    feature("sampling/top-k-min-p", ONE, STREAM, fields=NUCLEUS | {"top_k": 40, "min_p": 0.05}),
    feature("sampling/bias-and-stops", ONE, STREAM, fields={"logit_bias": {"1000": 1}, "stop": ["@@@", "The End."]}),
    feature("sampling/penalties-16-streams", MANY, STREAMS, **PENALTIES),
    Row(
        "sampling/n-8",
        MANY,
        Load(COMPLETIONS, is_streamed=False, prompt=16, answer=32, fields=NUCLEUS | {"n": 8}, theirs=UNFILTERED),
    ),
    Row(
        "sampling/n-8-after-512",
        MANY,
        Load(COMPLETIONS, is_streamed=False, prompt=512, answer=32, fields=NUCLEUS | {"n": 8}, theirs=UNFILTERED),
    ),
    feature("logprobs/top-20", ONE, STREAM, **TOP_20),
    feature("logprobs/top-20-generate", ONE, NATIVE, **NATIVE_TOP_20),
    feature("logprobs/100-chosen", ONE, NATIVE, **CHOSEN_100),
    feature("logprobs/top-20-16-streams", MANY, STREAMS, **TOP_20),
    feature("logprobs/prompt-32-x8", ONE, prefill(32, requests=8), **ECHO),
    feature("logprobs/prompt-1024", ONE, prefill(1024), **ECHO),
    feature("grammar/schema", ONE, STREAM, **SCHEMA),
    feature("grammar/regex", ONE, STREAM, **SENTENCES),
    feature("grammar/schema-short-x8", ONE, SHORT_ANSWERS, theirs=MAY_END, fields=schema(cities())),
    feature("grammar/new-schema-short-x8", ONE, SHORT_ANSWERS, varying=new_schema, theirs=MAY_END),
    feature("grammar/schema-16-streams", MANY, STREAMS, **SCHEMA),
    feature(
        "grammar/tool-call",
        WITH_TOOLS,
        Load(fields={"tools": [TOOL]}),
        fields={"tools": [TOOL], "tool_choice": "required"},
        shows="tool_calls",
    ),
    *(
        row
        for kind in (SIXTEEN_BIT, "Q8_0", "Q4_1", "Q5_0", "IQ4_NL", "Q4_K_M")
        for row in prefill_and_decode(f"weights/{kind}", Server(weights=kind))
    ),
    *(
        row
        for kind in ("int8", "int4", "fp8")
        for row in prefill_and_decode(
            f"weights/{kind}", Server(weights=SIXTEEN_BIT).with_flags(f"--quantization {kind}")
        )
    ),
    Row(
        "start/1.7B-Q4_K_M",
        LARGE,
        None,
    ),
    *prefill_and_decode("weights/1.7B-Q4_K_M", LARGE, prompt=128, answer=24),
    Row("kv/int8/prefill-1024", KV_INT8, prefill(1024)),
    Row("kv/int8/stream-after-1024", KV_INT8, replace(LONG_CONTEXT, prompt=1024)),
    Row("kv/fp8_e4m3/prefill-1024", KV_FP8, prefill(1024)),
    Row("kv/fp8_e4m3/stream-after-1024", KV_FP8, replace(LONG_CONTEXT, prompt=1024)),
    Row("tier/L1", ONE, cached("device", cycle=1)),
    Row(
        "tier/L2",
        Server(flags=f"{SMALL_L1} --hicache-ratio 4", peer_flags=slots(1, 1280, "--cache-ram 1024")),
        cached("host"),
    ),
    Row(
        "tier/L3",
        Server(flags=f"{SMALL_L1} --hicache-ratio 0 --hicache-storage {{folder}}", peer_flags=None),
        cached("storage"),
    ),
    *(
        Row(
            f"transport/{kind}",
            Server(prefill_workers=1, flags=f"--transport {kind} --decode-args '{SMALL_L1}'", peer_flags=None),
            cached("transferred_tokens"),
        )
        for kind in ("shm", "tcp", "quic")
    ),
    *prefill_and_decode("ranks/disaggregated", Server(prefill_workers=1, peer_flags=None)),
    *prefill_and_decode("ranks/pp-2", ONE.with_flags("--pp-size 2")),
    *prefill_and_decode("ranks/tp-2", ONE.with_flags("--tp-size 2")),
    *prefill_and_decode("family/granite-1B", Server("granite", SIXTEEN_BIT, peer_flags=None), prompt=256, answer=32),
    *(
        row
        for name in TINY_MODELS
        for row in prefill_and_decode(f"family/{name}", Server(name, SIXTEEN_BIT, peer_flags=None))
    ),
]
