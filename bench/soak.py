#!/usr/bin/env python3
"""Load a server on loopback with all its protocols, and restart it under that load.

A tenth of the requests are malformed, and a tenth disconnect. Every other one is sent until it is answered, and must
get the answer that a server without cache or drafts gives it alone. Memory and descriptors must stay flat.
"""

import argparse
import http.client
import json
import random
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from race import free_port, resident_bytes
from traffic import answer, request

CLIENTS, DISTINCT = 32, 1000
# The restarts come early, so that the last server lives long enough to show a leak.
RESTARTS = {1: signal.SIGTERM, 2: signal.SIGKILL, 3: signal.SIGTERM, 4: signal.SIGKILL}
ROUNDS = 20
SOUND = {"lone answer", "malformed: 400", "disconnected"}


class Server:
    """It keeps its port through restarts."""

    def __init__(self, command: list[str]) -> None:
        self.port = free_port()
        self.command = [*command, "--port", str(self.port)]
        # This is odd while the server is down.
        self.epoch = 0
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                time.sleep(0.05)
        raise SystemExit(f"the server did not start; run {' '.join(self.command)}")

    def restart(self, how: signal.Signals) -> None:
        self.epoch += 1
        self.process.send_signal(how)
        if self.process.wait() != 0 and how == signal.SIGTERM:
            raise SystemExit(f"the server ended with {self.process.returncode}")
        self.start()
        self.epoch += 1

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def post(self, route: str, body: bytes) -> tuple[int, bytes]:
        """It tries again after a 429, and after a failure that a restart explains."""
        while True:
            epoch = self.epoch
            try:
                with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
                    connection.request("POST", route, body)
                    reply = connection.getresponse()
                    if reply.status != 429:
                        return reply.status, reply.read()
            except (OSError, http.client.HTTPException):
                if epoch == self.epoch and epoch % 2 == 0:
                    raise
            time.sleep(0.1)


def disconnect(port: int, route: str, body: bytes, rng: random.Random) -> None:
    """It leaves in the middle of its request or some time after it, with a reset or in order."""
    whole = f"POST {route} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    try:
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(rng.choice([whole[: rng.randrange(len(whole))], whole, whole, whole + b"\r\n"]))
            time.sleep(rng.random() / 3)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0))
    except ConnectionError:
        pass


def visit(server: Server, number: int, answers: list[Any]) -> str:
    rng = random.Random(number)
    pick = rng.randrange(DISTINCT)
    route, body = request(pick)
    if number % 10 == 0:
        cut = body[: rng.randrange(len(body))]
        mistyped = body.replace(b'"max_tokens": ', b'"max_tokens": -9')
        return f"malformed: {server.post(route, rng.choice([cut, mistyped, rng.randbytes(200)]))[0]}"
    if number % 10 == 1:
        disconnect(server.port, route, body, rng)
        return "disconnected"
    status, reply = server.post(route, body)
    if status != 200:
        return str(status)
    return "lone answer" if answer(reply) == answers[pick] else "WRONG ANSWER"


def lone_answers(command: list[str]) -> list[Any]:
    with closing(Server([*command, "--draft", "off", "--no-prefix-cache"])) as server:
        replies = [server.post(*request(seed)) for seed in range(DISTINCT)]
    for status, reply in replies:
        if status != 200 or any(part.get("error") for part in answer(reply)):
            raise SystemExit(f"a lone request got {status}: {reply[-300:]!r}")
    return [answer(reply) for _, reply in replies]


def check_flat(name: str, samples: list[float], slack: float) -> None:
    """The peak of the second half is held against that of the first."""
    half = len(samples) // 2
    earlier, later = max(samples[:half]), max(samples[half:])
    if later > slack * earlier:
        raise SystemExit(f"the server's {name} grew from {earlier} to {later}")


def soak(command: list[str], requests: int) -> None:
    answers = lone_answers(command)
    outcomes: Counter[str] = Counter()
    mebibytes: list[float] = []
    descriptors: list[float] = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as pool:
        # Small caches are soon full, and then evict all the time.
        caches = ["--cache-memory", "64M", "--cache-dir", folder, "--cache-disk", "256M"]
        with closing(Server([*command, *caches])) as server:
            size = requests // ROUNDS
            for index in range(ROUNDS):
                numbers = range(index * size, (index + 1) * size)
                visits = [pool.submit(visit, server, number, answers) for number in numbers]
                if index in RESTARTS:
                    visits[size // 2].result()
                    server.restart(RESTARTS[index])
                outcomes.update(one.result() for one in visits)
                time.sleep(1)
                mebibytes.append(resident_bytes(server.process.pid) / 2**20)
                descriptors.append(server.descriptors())
                held = f"{mebibytes[-1]:.1f} MiB, {descriptors[-1]} descriptors"
                print(f"{outcomes.total()} requests: {held}", flush=True)
    print(json.dumps(outcomes))
    if set(outcomes) - SOUND:
        raise SystemExit("some requests got the wrong reply")
    last_restart = max(RESTARTS)
    check_flat("memory", mebibytes[last_restart:], slack=1.05)
    check_flat("descriptors", descriptors[last_restart:], slack=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="one with a vision tower; further flags go to the server")
    parser.add_argument("--eitri", default="target/release/eitri")
    parser.add_argument("--requests", type=int, default=20_000)
    args, flags = parser.parse_known_args()
    soak([args.eitri, "serve", args.artifact, "--reasoning", "off", *flags], args.requests)


if __name__ == "__main__":
    main()
