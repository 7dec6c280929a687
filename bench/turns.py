#!/usr/bin/env python3
"""Race SmolLM2-1.7B on the MLPerf turns that fit its context, with drafting, and with each engine's own replies.

Run setup.sh first, with 1.7B in SMOL_SIZES. The model's template has no tools, and each engine would describe them in
its own words, so both get the tokens of Eitri's prompt. The history is the recorded one, as in MLPerf.
"""

import argparse
import json
import os
import time
from contextlib import ExitStack

from race import HOME, Json, conversations, post, server

CONTEXT = 8192


def prompts(url: str, picks: list[int], most_tokens: int) -> list[list[int]]:
    found = []
    recorded = conversations()
    for pick in picks:
        for request, _ in recorded[pick]:
            text = post(url + "/apply-template", request)["prompt"]
            tokens = post(url + "/tokenize", {"content": text})["tokens"]
            if len(tokens) > most_tokens:
                break
            found.append(tokens)
    return found


def summary(turns: list[tuple[float, int]]) -> Json:
    seconds, tokens = map(sum, zip(*turns, strict=True))
    return {"turn_s": round(seconds / len(turns), 2), "tokens": tokens, "tokens_per_s": round(tokens / seconds, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="SmolLM2-1.7B-Instruct, compiled for this CPU")
    parser.add_argument("--eitri", default="target/release/eitri")
    parser.add_argument("--conversations", type=int, nargs="+", default=[0])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--peer", default="-fa off --spec-type ngram-cache", help="llama-server's further flags")
    args = parser.parse_args()

    threads = str(os.cpu_count())
    commands = {
        "eitri": [args.eitri, "serve", args.artifact, "--threads", threads, "--context", str(CONTEXT)],
        "llama_cpp": [str(HOME / "bin/llama-server"), "-m", str(HOME / "smol-1.7B-Q4_0.gguf"), "-t", threads,
                      "-c", str(CONTEXT), "-np", "1", *args.peer.split()],
    }
    turns: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    with ExitStack() as stack:
        urls = {name: stack.enter_context(server(command)) for name, command in commands.items()}
        for prompt in prompts(urls["eitri"], args.conversations, CONTEXT - args.max_tokens):
            for name, url in urls.items():
                request = {"prompt": prompt, "max_tokens": args.max_tokens, "temperature": 0}
                start = time.perf_counter()
                reply = post(url + "/v1/completions", request)
                turns[name].append((time.perf_counter() - start, reply["usage"]["completion_tokens"]))
    ours, peers = map(summary, turns.values())
    speedup = round(peers["turn_s"] / ours["turn_s"], 2)
    print(json.dumps({"turns": len(turns["eitri"]), "eitri": ours, "llama_cpp": peers, "speedup": speedup}))


if __name__ == "__main__":
    main()
