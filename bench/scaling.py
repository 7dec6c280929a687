#!/usr/bin/env python3
"""Give each kind of input at its usual size and at ten times that, and compare the time and the memory.

A request's time is the server's work before the engine has it. Memory is the growth of the process's peak.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from race import Json, metric, resident_bytes
from soak import Server
from traffic import WORDS, image_block, png

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
COUNT, CHAT = "/v1/messages/count_tokens", "/v1/chat/completions"
RUNS = 15
# The allocator takes memory in pieces, so less than this is noise.
LEAST_BYTES = 4 << 20
# This allows for noise, and for data that no longer fits a core's cache.
MOST_GROWTH = 13
Cost = tuple[float, int]


def words(count: int) -> str:
    """Each text is new, so that no cache has it."""
    return " ".join(random.choices(WORDS, k=count))


def asking(content: str | list[Json], **more: object) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **more}


def fields(count: int) -> Json:
    properties = {f"field{index}": {"type": "string", "pattern": f"^[a-z]+{index}$"} for index in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def history(turns: int) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Go."}]
    for index in range(turns):
        call = {"type": "tool_use", "id": str(index), "name": "bash", "input": {"command": words(5)}}
        result = {"type": "tool_result", "tool_use_id": str(index), "content": words(20)}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": messages}


def tools(count: int) -> Json:
    functions = [{"name": f"tool{index}", "strict": True, "parameters": fields(2)} for index in range(count)]
    return asking("Go.", tools=[{"function": function} for function in functions])


def fitting(schema: Json) -> Json:
    return asking("Go.", response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def images(count: int, height: int) -> Json:
    return asking([image_block(png(random.getrandbits(32), 1000, height)) for _ in range(count)])


REQUESTS: list[tuple[str, int, str, Callable[[int], Json]]] = [
    ("words of a message", 5000, COUNT, lambda size: asking(words(size))),
    ("turns of a history", 50, COUNT, history),
    ("JSON values", 10_000, COUNT, lambda size: asking("Go.", chat_template_kwargs={"x": [{"a": 0}] * (size // 2)})),
    ("token ids", 20_000, "/detokenize", lambda size: {"tokens": random.choices(range(2000), k=size)}),
    ("strict tools", 20, CHAT, tools),
    ("properties of a schema", 40, CHAT, lambda size: fitting(fields(size))),
    ("values of an enum", 500, CHAT, lambda size: fitting({"enum": [f"value{index}" for index in range(size)]})),
    ("bytes of a pattern", 1000, CHAT, lambda size: fitting({"pattern": "[a-z]{2}x-" * (size // 10)})),
    ("images", 4, COUNT, lambda size: images(size, 1000)),
    ("rows of an image", 2000, COUNT, lambda size: images(1, size)),
]


def cost_of_request(command: list[str], route: str, make: Callable[[int], Json], size: int) -> Cost:
    with closing(Server(command)) as server:
        prepared = partial(metric, f"http://127.0.0.1:{server.port}", "eitri_prepare_seconds_sum")

        def seconds_for(body: bytes) -> float:
            before, started = prepared(), time.perf_counter()
            status, reply = server.post(route, body)
            if status != 200:
                raise SystemExit(f"{route} gave {status}: {reply!r}")
            return prepared() - before if route == CHAT else time.perf_counter() - started

        seconds_for(json.dumps(make(max(1, size // 100))).encode())
        before = resident_bytes(server.process.pid, "VmHWM")
        times = [seconds_for(json.dumps(make(size)).encode())]
        grown = resident_bytes(server.process.pid, "VmHWM") - before
        times += [seconds_for(json.dumps(make(size)).encode()) for _ in range(RUNS - 1)]
    return statistics.median(times), grown


def cost_of_command(command: list[str]) -> Cost:
    """It counts the whole process."""
    costs = []
    for _ in range(RUNS):
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit(f"this failed: {' '.join(command)}")
        costs.append((time.perf_counter() - started, usage.ru_maxrss << 10))
    return sorted(costs)[RUNS // 2]


def cost_of_layers(eitri: str, folder: Path, fixture: str, flags: list[str], layers: int) -> Cost:
    config = json.loads((FIXTURES / fixture / "config.json").read_text())
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    text["layer_types"] = (text["layer_types"] * layers)[:layers]
    shutil.rmtree(folder / "model", ignore_errors=True)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    return cost_of_command([eitri, "compile", f"{folder}/model", "--no-weights", "-o", f"{folder}/out.eitri", *flags])


def cost_of_template(eitri: str, folder: Path, artifact: str, kibibytes: int) -> Cost:
    line = "{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}".ljust(127) + "\n"
    source = line * (8 * kibibytes) + "{{- messages[-1].content }}"
    (folder / "template.jinja").write_text(source)
    flags = ["-p", "Hi", "--max-tokens", "1", "--chat-template", f"{folder}/template.jinja"]
    return cost_of_command([eitri, "run", artifact, *flags])


def compare(name: str, usual: int, cost: Callable[[int], Cost]) -> bool:
    (seconds, held), (more_seconds, more_held) = cost(usual), cost(10 * usual)
    growths = [more_seconds / seconds, max(more_held, LEAST_BYTES) / max(held, LEAST_BYTES)]
    times = f"{1000 * seconds:.1f} to {1000 * more_seconds:.1f} ms"
    print(f"| {usual:,} {name} | {times} | {growths[0]:.1f} | {held >> 20} to {more_held >> 20} MiB |", flush=True)
    return max(growths) <= MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="one with a vision tower")
    parser.add_argument("--eitri", default="target/release/eitri")
    args = parser.parse_args()
    random.seed(1)
    serve = [args.eitri, "serve", args.artifact, "--reasoning", "off", "--context", "256k", "--cache-memory", "1G"]
    graph = ["--graph", str(FIXTURES.parent.parent / "examples/gemma3.ir")]
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        # Linux starts a child's peak at its parent's, so commands go before the requests make this process grow.
        cases = [
            ("KiB of a template", 10, partial(cost_of_template, args.eitri, folder, args.artifact)),
            ("layers of a config", 48, partial(cost_of_layers, args.eitri, folder, "tiny-hybrid", [])),
            ("layers of IR text", 48, partial(cost_of_layers, args.eitri, folder, "tiny-gemma3_text", graph)),
        ]
        for name, usual, route, make in REQUESTS:
            cases.append((name, usual, partial(cost_of_request, serve, route, make)))
        too_fast = [name for name, usual, cost in cases if not compare(name, usual, cost)]
    if too_fast:
        raise SystemExit(f"these grow faster than their input: {', '.join(too_fast)}")


if __name__ == "__main__":
    main()
