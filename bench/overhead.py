#!/usr/bin/env python3
"""Time the server's own work for recorded MLPerf turns of about 15,000 tokens."""

import argparse
import statistics

from race import Json, conversations, metric, post, server

CHAT = "/v1/chat/completions"


def turns(command: list[str]) -> None:
    """Asking again leaves the engine the match and one step of a few rows, which bounds the match."""
    times = []
    with server(command) as url:

        def ask(request: Json, clock: str) -> tuple[int, float]:
            before = metric(url, clock)
            tokens = post(url + CHAT, {**request, "max_tokens": 1})["usage"]["prompt_tokens"]
            return tokens, 1000 * (metric(url, clock) - before)

        for conversation in conversations()[:6]:
            for request, _ in conversation:
                tokens, prepare = ask(request, "eitri_prepare_seconds_sum")
                if tokens > 17_000:
                    break
                if tokens > 13_000:
                    times.append((prepare, ask(request, "eitri_prefill_seconds_sum")[1]))
    for name, column in zip(
        ["parse, template and tokenize", "match and one step"], zip(*times, strict=True), strict=True
    ):
        print(f"{name}: median {statistics.median(column):.1f} ms, most {max(column):.1f} ms, of {len(column)} turns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an artifact, or a model to compile; further flags go to the server")
    parser.add_argument("--eitri", default="target/release/eitri")
    args, flags = parser.parse_known_args()
    turns([args.eitri, "serve", args.model, "--reasoning", "off", *flags])


if __name__ == "__main__":
    main()
