#!/usr/bin/env python3
"""Time decoding with `--draft auto` against `--draft off`, on a reply that copies code and on free prose.

Each round starts both servers afresh, so that the lookup drafter has never seen the reply.
"""

import argparse
import inspect
import json
import statistics
import time

from race import post, server

CODE = inspect.getsource(server)
PROMPTS = {
    "copy": f"```python\n{CODE}```\nWrite this function out again, with the variable `process` renamed to `child`.",
    "prose": "Tell me about the history of lighthouses, and what life was like for their keepers.",
}


def decode(url: str, prompt: str, tokens: int) -> tuple[float, str]:
    """Tokens a second, and the reply. A first request puts the prompt in the cache."""
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
    post(url + "/v1/chat/completions", {**request, "max_tokens": 1})
    start = time.perf_counter()
    reply = post(url + "/v1/chat/completions", {**request, "max_tokens": tokens})
    speed = reply["usage"]["completion_tokens"] / (time.perf_counter() - start)
    return speed, reply["choices"][0]["message"]["content"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an artifact, or a model to compile")
    parser.add_argument("--eitri", default="target/release/eitri")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=300)
    args = parser.parse_args()

    for name, prompt in PROMPTS.items():
        speeds: dict[str, list[float]] = {"off": [], "auto": []}
        replies = set()
        for _ in range(args.rounds):
            for mode, runs in speeds.items():
                with server([args.eitri, "serve", args.model, "--draft", mode]) as url:
                    speed, reply = decode(url, prompt, args.tokens)
                runs.append(speed)
                replies.add(reply)
        if len(replies) > 1:
            raise SystemExit(f"the replies to `{name}` differ")
        off, auto = map(statistics.median, speeds.values())
        copied = sum(len(line) for line in reply.splitlines() if line in prompt) / len(reply)
        figures = {"off": off, "auto": auto, "ratio": auto / off, "share_in_copied_lines": copied}
        print(name, json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
