#!/usr/bin/env python3
"""Load a server on loopback.

soak   32 clients send 5000 requests; a tenth are malformed and a tenth disconnect. Every other one must
       get a 429, or the answer that a server without cache or drafts gives it alone.
turns  The server's own work for a recorded MLPerf turn of about 15,000 tokens.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from race import Json, conversations, post, server

CHAT = "/v1/chat/completions"
CLIENTS, REQUESTS, DISTINCT = 32, 5000, 1000
WORDS = Path(__file__).read_text().split()
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
OPTIONS: list[Json] = [
    {},
    {"temperature": 0.8, "seed": 1},
    {"tool_choice": "required"},
    {"response_format": {"type": "json_object"}},
]


def good_request(seed: int) -> Json:
    """It has the opening of a twentieth of the others."""
    rng = random.Random(seed)
    opening, question = random.Random(seed % 20).choices(WORDS, k=40), rng.choices(WORDS, k=rng.randrange(1, 60))
    return {
        "messages": [{"role": "system", "content": " ".join(opening)}, {"role": "user", "content": " ".join(question)}],
        "tools": [{"type": "function", "function": {"name": "bash", "parameters": PARAMETERS}}],
        "temperature": 0,
        "max_tokens": rng.randrange(1, 60),
        "return_token_ids": True,
        **rng.choice(OPTIONS),
    }


def token_ids(reply: str) -> list[int]:
    parts = re.findall(r"^data: (\{.*)$", reply, re.MULTILINE) or [reply]
    return [token for part in parts for token in json.loads(part)["choices"][0]["token_ids"]]


def visit(url: str, number: int, answers: list[list[int]]) -> str:
    rng = random.Random(number)
    pick = rng.randrange(DISTINCT)
    body = json.dumps({**good_request(pick), "stream": rng.random() < 0.5})
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        if number % 10 == 0:
            connection.request("POST", CHAT, rng.choice([body[: rng.randrange(len(body))], body.replace("user", "x")]))
            return f"malformed: {connection.getresponse().status}"
        connection.request("POST", CHAT, body)
        if number % 10 == 1:
            time.sleep(rng.random() / 3)
            return "disconnected"
        reply = connection.getresponse()
        if reply.status == 200:
            return "solo answer" if token_ids(reply.read().decode()) == answers[pick] else "WRONG ANSWER"
        time.sleep(int(reply.headers.get("Retry-After", 0)))
        return str(reply.status)


def metric(url: str, name: str) -> float:
    with urllib.request.urlopen(url + "/metrics") as reply:
        return next(float(line.split()[1]) for line in reply.read().decode().splitlines() if line.startswith(name))


def soak(command: list[str]) -> None:
    with server([*command, "--draft", "off", "--no-prefix-cache"]) as url:
        answers = [post(url + CHAT, good_request(seed))["choices"][0]["token_ids"] for seed in range(DISTINCT)]
    with server(command) as url, ThreadPoolExecutor(CLIENTS) as pool:
        outcomes: Counter[str] = Counter()
        for outcome in pool.map(lambda number: visit(url, number, answers), range(REQUESTS)):
            outcomes[outcome] += 1
            if outcomes.total() % 500 == 0:
                print(f"{outcomes.total()} requests: {metric(url, 'eitri_resident_bytes') / 2**20:.1f} MiB", flush=True)
    print(json.dumps(outcomes))
    if set(outcomes) - {"solo answer", "429", "disconnected", "malformed: 400"}:
        raise SystemExit("some requests got the wrong reply")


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["soak", "turns"])
    parser.add_argument("model", help="an artifact, or a model to compile; further flags go to the server")
    parser.add_argument("--eitri", default="target/release/eitri")
    args, flags = parser.parse_known_args()
    {"soak": soak, "turns": turns}[args.part]([args.eitri, "serve", args.model, "--reasoning", "off", *flags])


if __name__ == "__main__":
    main()
