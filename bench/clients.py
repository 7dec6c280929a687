#!/usr/bin/env python3
"""Measure a server with several clients. Run setup.sh first. Prints one JSON object.

  throughput  tokens a second for one client and for four, beside llama-server with four slots; drafting is off
  fairness    the first token of a short request that arrives during a prefill of 10,000 tokens
  restart     the turn after a kill -9, which comes ten seconds after the last one, from --cache-dir
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from race import HOME, QUICKLY, Json, conversations, post, server, timed

THREADS = str(os.cpu_count())
CLIENTS = 4
PROMPT_TOKENS = 16
REPLY_TOKENS = 256
CHUNK_TOKENS = 256


def fresh(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def complete(url: str, prompt: list[int], tokens: int) -> float:
    return timed(url + "/v1/completions", {"prompt": prompt}, tokens)


def tokens_a_second(url: str, clients: int) -> float:
    """All clients start together, each with a prompt of its own. Their prefills count towards the time."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: complete(url, fresh(PROMPT_TOKENS), REPLY_TOKENS), range(clients)))
    return clients * REPLY_TOKENS / (time.perf_counter() - start)


def throughput(serve: list[str], model: str, rounds: int) -> Json:
    """The engines take turns, and llama.cpp gets the better of flash attention on and off."""
    peer = [str(HOME / "bin/llama-server"), "-m", str(HOME / f"{model}-Q4_0.gguf"), "-t", THREADS, "-c", "8192",
            "-np", str(CLIENTS)]
    with ExitStack() as stack:
        commands = [[*serve, "--context", "8192"], [*peer, "-fa", "on"], [*peer, "-fa", "off"]]
        ours, *peers = [stack.enter_context(server(command)) for command in commands]
        cases = [(ours, 1), (ours, CLIENTS), *((url, CLIENTS) for url in peers)]
        runs = [[tokens_a_second(url, clients) for url, clients in cases] for _ in range(rounds)]
    one, four, *rivals = (statistics.median(rates) for rates in zip(*runs, strict=True))
    return {"one_client": one, "four_clients": four, "llama_cpp_four_clients": max(rivals),
            "over_one_client": four / one, "over_llama_cpp": four / max(rivals)}


def fairness(serve: list[str]) -> Json:
    """Short requests keep arriving until the long one ends. A chunk's time is the mean of that prompt alone."""
    tokens = 10_000
    with server([*serve, "--context", "16384"]) as url, ThreadPoolExecutor(1) as pool:
        short_alone = statistics.median(complete(url, fresh(15), 1) for _ in range(5))
        long_alone = complete(url, fresh(tokens), 1)
        chunk = long_alone * CHUNK_TOKENS / tokens
        long = pool.submit(complete, url, fresh(tokens), 1)
        waits = []
        while not long.done():
            time.sleep(random.uniform(1, 3) * chunk)
            waits.append(complete(url, fresh(15), 1))
    return {"chunk_s": chunk, "short_alone_s": short_alone, "short_requests": len(waits),
            "median_s": statistics.median(waits), "most_s": max(waits), "most_in_chunks": max(waits) / chunk,
            "long_alone_s": long_alone, "long_in_company_s": long.result()}


def restart(serve: list[str]) -> Json:
    """The first server has no disk and is never killed, so its second turn is the one to match."""
    options = {"temperature": 0, "max_tokens": 32, "logprobs": True}
    earlier, later = ({**request, **options} for request, _ in conversations()[0][8:10])
    route = "/v1/chat/completions"
    with server(serve) as url:
        old_tokens = post(url + route, earlier)["usage"]["prompt_tokens"]
        start = time.perf_counter()
        expected = post(url + route, later)
        from_memory = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        # Leaving a server's block kills it.
        with server([*serve, "--cache-dir", folder]) as url:
            start = time.perf_counter()
            post(url + route, earlier)
            cold = time.perf_counter() - start
            time.sleep(10)
        disk_bytes = sum(entry.stat().st_size for entry in os.scandir(folder))
        with server([*serve, "--cache-dir", folder]) as url:
            start = time.perf_counter()
            actual = post(url + route, later)
            from_disk = time.perf_counter() - start
    return {"old_tokens": old_tokens, "disk_mib": disk_bytes / 2**20,
            "computed_again": old_tokens - actual["usage"]["prompt_tokens_details"]["cached_tokens"],
            "is_the_same": actual["choices"] == expected["choices"],
            "earlier_turn_cold_s": cold, "from_memory_s": from_memory, "from_disk_s": from_disk}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["smol360", "hybrid"], help="only the hybrid's context holds the last two")
    parser.add_argument("part", choices=["throughput", "fairness", "restart"])
    parser.add_argument("--eitri", required=True, help="path of the binary")
    parser.add_argument("--cpu", help="the instruction set to compile for, such as avx2")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        artifact = folder + "/clients.eitri"
        flags = ["--cpu", args.cpu] if args.cpu else []
        subprocess.run([args.eitri, "compile", str(HOME / args.model), *QUICKLY, *flags, "-o", artifact],
                       check=True, stdout=subprocess.DEVNULL)
        serve = [args.eitri, "serve", artifact, "--threads", THREADS, "--draft", "off", "--reasoning", "off"]
        if args.part == "throughput":
            figures = throughput(serve, args.model, args.rounds)
        else:
            figures = fairness(serve) if args.part == "fairness" else restart(serve)
    print(json.dumps({name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}))


if __name__ == "__main__":
    main()
