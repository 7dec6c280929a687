#!/usr/bin/env python3
"""Race eitri against llama.cpp over HTTP on one checkpoint, taking turns request by request.

Run setup.sh first. Prints one JSON object: seconds for each engine, and the peer's time over ours.
  prefill, decode            512 new tokens, then 64 generated, from an empty context
  deep_prefill, deep_decode  the same after 4096 cached tokens
  replay                     recorded MLPerf turns; both engines generate the recorded call's length
For the first four the peer gets the better of flash attention on and off. A run takes about six minutes.
Drafting is off on both sides: random weights and tiny models repeat themselves, which flatters it.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

HOME = Path(os.environ.get("PEER_HOME", Path.home() / ".cache/eitri-peer"))
DATASET = Path(os.environ.get("EITRI_TEST_DATA", ".")) / "mlperf/agentic_coding_2.5h.jsonl"
# Calibration changes no speed, and takes a minute or two.
QUICKLY = ["--self-calibration", "off"]
Json = dict[str, Any]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    """`VmHWM` gives the peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


@contextmanager
def server(command: list[str]) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            for _ in range(1200):
                if process.poll() is not None:
                    break
                try:
                    urllib.request.urlopen(url + "/health", timeout=5)
                except OSError:
                    time.sleep(0.1)
                else:
                    yield url
                    return
            log.seek(0)
            raise SystemExit(f"{command[0]} did not start: {log.read().decode(errors='replace')[-300:]}")
        finally:
            process.kill()
            process.wait()


def post(url: str, body: Json) -> Json:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=1200) as reply:
        return json.load(reply)


def metric(url: str, name: str) -> float:
    with urllib.request.urlopen(url + "/metrics") as reply:
        return next(float(line.split()[1]) for line in reply.read().decode().splitlines() if line.startswith(name))


def timed(url: str, body: Json, tokens: int) -> float:
    start = time.perf_counter()
    reply = post(url, {**body, "max_tokens": tokens, "temperature": 0, "ignore_eos": True})
    if reply["usage"]["completion_tokens"] != tokens:
        raise SystemExit(f"asked for {tokens} tokens, got {reply['usage']}")
    return time.perf_counter() - start


def conversations() -> list[list[tuple[Json, Json]]]:
    """Each conversation as (request, recorded reply) pairs, in the shape the MLPerf harness sends."""
    found: dict[str, list[tuple[Json, Json]]] = {}
    messages: list[Json] = []
    tools: list[Json] = []
    for row in map(json.loads, DATASET.read_text().splitlines()):
        if row["conversation_id"] not in found:
            found[row["conversation_id"]] = []
            messages, tools = [{"role": "system", "content": row["system"]}], row["tools"]
        if row["role"] == "user":
            messages.append({"role": "user", "content": row["content"]})
        elif row["role"] == "tool":
            messages += [{"role": "tool", **result} for result in row["tool_results"]]
        else:
            reply = {key: row[key] for key in ("role", "reasoning_content", "tool_calls")}
            found[row["conversation_id"]].append(({"messages": list(messages), "tools": tools}, reply))
            messages.append(reply)
    return list(found.values())


def kernels(urls: list[str], rounds: int) -> dict[str, list[float]]:
    rng = random.Random()

    def fresh(count: int) -> list[int]:
        return [rng.randrange(1000, 30000) for _ in range(count)]

    result = {}
    for name, depth in (("", 0), ("deep_", 4096)):
        prompt = fresh(depth or 32)
        for url in urls:
            timed(url + "/v1/completions", {"prompt": prompt}, 1)
        prefill: list[list[float]] = [[] for _ in urls]
        decode: list[list[float]] = [[] for _ in urls]
        for _ in range(rounds):
            # Each prompt extends the last, so no engine needs to rewind a recurrent state.
            filled = (prompt if depth else []) + fresh(512)
            prompt = filled + fresh(1)
            for side, url in enumerate(urls):
                prefill[side].append(timed(url + "/v1/completions", {"prompt": filled}, 1))
                decode[side].append(timed(url + "/v1/completions", {"prompt": prompt}, 64))
        result[name + "prefill"] = [statistics.median(times) for times in prefill]
        result[name + "decode"] = [statistics.median(times) for times in decode]
    return result


def replay(urls: list[str], picks: list[int], turns: int) -> dict[str, list[float]]:
    totals = [0.0 for _ in urls]
    recorded = conversations()
    for pick in picks:
        for request, reply in recorded[pick][:turns]:
            tokens = 25 + sum(len(call["function"]["arguments"]) for call in reply["tool_calls"]) // 4
            for side, url in enumerate(urls):
                totals[side] += timed(url + "/v1/chat/completions", request, tokens)
    return {"replay": totals}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["smol360", "hybrid", "moe"])
    parser.add_argument("part", choices=["kernels", "replay"], help="replay needs the hybrid's chat template")
    parser.add_argument("--eitri", help="path of the binary; without it the peer races itself, to show the noise")
    parser.add_argument("--conversations", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--head", help="the format of Eitri's LM head, if not the default")
    args = parser.parse_args()

    threads = str(os.cpu_count())
    context = "32768" if args.model == "hybrid" else "8192"
    peers = [[str(HOME / "bin/llama-server"), "-m", str(HOME / f"{args.model}-Q4_0.gguf"), "-t", threads,
              "-c", context, "-np", "1", "-fa", flash, "--reasoning", "off", "--skip-chat-parsing"]
             for flash in (("on", "off") if args.part == "kernels" else ("on",))]
    with ExitStack() as stack:
        ours = peers[0]
        if args.eitri:
            artifact = stack.enter_context(tempfile.TemporaryDirectory()) + "/race.eitri"
            head = ["--head", args.head] if args.head else []
            subprocess.run([args.eitri, "compile", str(HOME / args.model), *QUICKLY, *head, "-o", artifact],
                           check=True, stdout=subprocess.DEVNULL)
            ours = [args.eitri, "serve", artifact, "--threads", threads, "--context", context,
                    "--draft", "off", "--reasoning", "off"]
        urls = [stack.enter_context(server(command)) for command in (ours, *peers)]
        times = kernels(urls, args.rounds) if args.part == "kernels" else replay(urls, args.conversations, args.turns)
    print(json.dumps({name: {"eitri_s": round(mine, 3), "llama_cpp_s": round(min(rest), 3),
                             "speedup": round(min(rest) / mine, 2)} for name, (mine, *rest) in times.items()}))


if __name__ == "__main__":
    main()
