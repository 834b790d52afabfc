"""Runs loads on OpenVINO GenAI's continuous batching, on token ids and with no prefix cache. It needs `openvino-genai`.

Each line of standard input has flags of `baton bench serve`, whose requests all start at once. It is answered by a line with
the part of that command's report that the benchmark reads.
"""

import argparse
import json
import random
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def run(pipeline: Any, load: argparse.Namespace) -> dict[str, Any]:
    config, choose = openvino_genai.GenerationConfig(), random.Random(load.seed).choices
    config.max_new_tokens, config.ignore_eos = load.output_tokens, True
    prompts = [np.array([choose(range(1000, 30000), k=load.input_tokens)], np.int64) for _ in range(load.requests)]
    timelines: list[list[float]] = [[] for _ in prompts]
    began = time.perf_counter()
    handles = [pipeline.add_request(at, openvino.Tensor(prompt), config) for at, prompt in enumerate(prompts)]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter() - began
        for handle, events in zip(handles, timelines):
            while handle.can_read():
                events += [now for output in handle.read().values() for _ in output.generated_ids]
    return {
        "failed": 0,
        "failures": {},
        "hit_rate": 0,
        "short": sum(len(events) < load.output_tokens for events in timelines),
        "ttft": {"mean": sum(events[0] for events in timelines) / len(timelines)},
        "timelines": [{"events": events, "cached_tokens": 0} for events in timelines],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder that optimum-cli has exported")
    parser.add_argument("--chunk", type=int, default=256, help="tokens in a step")
    parser.add_argument("--kv", default="u8", help="the type of the KV cache")
    args = parser.parse_args()
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, args.chunk, False
    pipeline = openvino_genai.ContinuousBatchingPipeline(args.model, scheduler, "CPU", {"KV_CACHE_PRECISION": args.kv})
    loads = argparse.ArgumentParser()
    for flag in ("--requests", "--concurrency", "--input-tokens", "--output-tokens", "--seed"):
        loads.add_argument(flag, type=int)
    for line in sys.stdin:
        print(json.dumps({"runs": [run(pipeline, loads.parse_args(line.split()))]}), flush=True)


if __name__ == "__main__":
    main()
