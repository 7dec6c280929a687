#!/usr/bin/env python3
"""Measure the edges of serving: start-up, idling, too many threads, and time and memory in long contexts.

Run setup.sh first. In long contexts, llama.cpp gets requests of the same lengths. A run takes about ten minutes.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from race import HOME, QUICKLY, server, timed

ROOM = 1024


def fresh(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def child() -> Path:
    """The one server that is running."""
    return Path("/proc") / Path(f"/proc/self/task/{os.getpid()}/children").read_text().strip()


def peak_mib() -> int:
    return int((child() / "status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def cpu_seconds() -> float:
    fields = (child() / "stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def extend(url: str, prompt: list[int]) -> dict[str, float]:
    """Seconds for 512 more tokens, and then for 64 generated ones."""
    prompt += fresh(512)
    prefill = timed(url + "/v1/completions", {"prompt": prompt}, 1)
    prompt += fresh(1)
    return {"prefill_s": prefill, "decode_s": timed(url + "/v1/completions", {"prompt": prompt}, 64)}


def first_token(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.read(1)):
            raise SystemExit(f"{command} printed nothing")
        return time.perf_counter() - start


def show(**figures: float) -> None:
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


def descend(url: str, depths: list[int]) -> None:
    """Takes one conversation through the depths."""
    prompt: list[int] = []
    for depth in depths:
        prompt += fresh(depth - len(prompt))
        timed(url + "/v1/completions", {"prompt": prompt}, 1)
        show(depth=depth, **extend(url, prompt), peak_mib=peak_mib())


def measure(eitri: str, artifact: str, peer: list[str], depths: list[int]) -> None:
    run = [eitri, "run", artifact, "-p", "Why is the sky blue?", "--max-tokens", "1"]
    show(first_token_s=statistics.median(first_token(run) for _ in range(7)))

    serve = [eitri, "serve", artifact, "--draft", "off"]
    for threads in (factor * (os.cpu_count() or 1) for factor in (1, 2, 8)):
        with server([*serve, "--threads", str(threads)]) as url:
            extend(url, [])
            times, busy = extend(url, []), cpu_seconds()
            time.sleep(3)
            show(threads=threads, **times, idle_cpu_s=cpu_seconds() - busy)

    for reached in (depths[:1], depths):
        context = str(reached[-1] + ROOM)
        for engine, command in (("eitri", [*serve, "--context", context]), ("llama.cpp", [*peer, "-c", context])):
            print(f"{engine}, with a context of {context}:")
            with server(command) as url:
                descend(url, reached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smol360", "hybrid"], help="smol360 needs depths under 7000")
    parser.add_argument("--eitri", default="target/release/eitri")
    parser.add_argument("--depths", type=int, nargs="+", default=[3000, 12000, 21000, 30000])
    args = parser.parse_args()

    peer = [str(HOME / "bin/llama-server"), "-m", str(HOME / f"{args.model}-Q4_0.gguf"), "-np", "1", "-fa", "on"]
    with tempfile.TemporaryDirectory() as folder:
        artifact = folder + "/limits.eitri"
        subprocess.run([args.eitri, "compile", str(HOME / args.model), *QUICKLY, "-o", artifact], check=True)
        measure(args.eitri, artifact, [*peer, "-t", str(os.cpu_count())], sorted(args.depths))


if __name__ == "__main__":
    main()
