#!/usr/bin/env python3
"""Check constrained answers against their schemas with an independent validator, Python's jsonschema.

Each line of DATA is {"name": ..., "schema": ...}, as in JSONSchemaBench. The tiny test model says random tokens, so an
answer is a seeded random walk through the masks. Numbers are compared exactly, and the formats that Baton enforces are
checked. It fails if any finished answer is invalid.

example:
  cargo build --release
  pip install 'jsonschema[format-nongpl]'
  bench/schemas.py DATA --list
"""

import decimal
import json
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema
import referencing
from servers import call, make_parser, positive, server, tiny_model

FORMATS = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
MAX_TOKENS = 600
# So that most strings, lists and objects end in time.
BIASES = {'"': 3, "}": 1, "]": 1, " ": -3, "\n": -3}


def number(text: str) -> decimal.Decimal:
    """An exponent is cut to a size that Decimal takes, and that is still past any bound in a schema."""
    digits, _, exponent = text.lower().partition("e")
    return decimal.Decimal(f"{digits}e{max(-MAX_TOKENS, min(MAX_TOKENS, int(exponent or 0)))}")


def parse(text: str) -> Any:
    return json.loads(text, parse_float=number)


def fault(schema: Any, answer: str) -> str | None:
    kind = jsonschema.validators.validator_for(schema)
    formats, known = jsonschema.FormatChecker(()), jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    formats.checkers = {name: known[name] for name in FORMATS}
    # An empty registry, so that no reference is fetched.
    validator = kind(schema, format_checker=formats, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(parse(answer)))
    except json.JSONDecodeError as broken:
        return str(broken)
    return None if error is None else f"{error.validator} at {error.json_path}: {error.message:.200}"


def answers(url: str, schema: Any, sampling: dict[str, Any]) -> list[str] | str:
    """The answers that finished, or why the schema is refused."""
    body = {"input_ids": [5], "sampling_params": {**sampling, "json_schema": json.dumps(schema)}}
    try:
        replies = json.loads(call(f"{url}/generate", body))
    except urllib.error.HTTPError as refusal:
        if refusal.code != 400:
            raise
        return str(json.load(refusal)["error"]["message"])
    replies = replies if isinstance(replies, list) else [replies]
    return [reply["text"] for reply in replies if reply["meta_info"]["finish_reason"]["type"] == "stop"]


def main() -> None:
    parser = make_parser(__doc__, "")
    parser.add_argument("data", type=Path)
    parser.add_argument("--samples", type=positive, default=8, help="answers for each schema")
    parser.add_argument("--list", action="store_true", help="say why each refused schema is refused")
    args = parser.parse_args()
    args.model_path = args.model_path or tiny_model()
    decimal.getcontext().prec = 2 * MAX_TOKENS
    lines = args.data.read_text().splitlines()
    with server(args, "decode", "--threads=1") as url, ThreadPoolExecutor(4) as pool:
        ids = json.loads(call(f"{url}/tokenize", {"prompt": list(BIASES), "add_special_tokens": False}))["tokens"]
        sampling = {"n": args.samples, "sampling_seed": 1, "temperature": 1, "top_k": -1, "top_p": 1}
        sampling |= {"max_new_tokens": MAX_TOKENS}
        bias = {"logit_bias": {tokens[0]: bias for tokens, bias in zip(ids, BIASES.values())}}
        results = list(pool.map(lambda line: answers(url, json.loads(line)["schema"], sampling | bias), lines))
    accepted = finished = invalid = 0
    for case, result in zip(map(parse, lines), results):
        if isinstance(result, str):
            if args.list:
                print(f"refused {case['name']}: {result!r:.200}")
            continue
        faults = [why for answer in result if (why := fault(case["schema"], answer))]
        for why in faults:
            print(f"invalid {case['name']}: {why!r}")
        accepted, finished, invalid = accepted + 1, finished + len(result), invalid + len(faults)
    print(f"{accepted} of {len(lines)} schemas accepted; {finished} answers finished, and {invalid} are invalid")
    sys.exit(invalid > 0)


if __name__ == "__main__":
    main()
