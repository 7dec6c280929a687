"""Seeded requests in each protocol, and what of a reply must not depend on the server's load."""

import base64
import json
import random
import struct
import zlib
from pathlib import Path
from typing import Any

from race import Json

WORDS = Path(__file__).read_text().split()
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
ANSWER = {"type": "json_schema", "name": "answer", "schema": PARAMETERS}
# These name a reply, or tell how the cache and the drafts fared.
VARYING = {"id", "call_id", "item_id", "created", "created_at", "usage", "sequence_number"}


def png(seed: int, width: int, height: int) -> str:
    """An image in base64, all of whose lines are the same noise."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    line = b"\0" + random.Random(seed).randbytes(3 * width)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    whole = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(line * height, 1)) + chunk(b"IEND", b"")
    return base64.b64encode(whole).decode()


def image_block(data: str) -> Json:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def chat(system: str, question: str, images: list[str], demand: str) -> tuple[str, Json]:
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + one}} for one in images]
    return "/v1/chat/completions", {
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "content": [*parts, {"type": "text", "text": question}]},
        ],
        "tools": [{"type": "function", "function": {"name": "bash", "parameters": PARAMETERS}}],
        "tool_choice": "required" if demand == "call" else "auto",
        "response_format": ANSWER if demand == "json" else None,
        "logprobs": True,
    }


def messages(system: str, question: str, images: list[str], demand: str) -> tuple[str, Json]:
    return "/v1/messages", {
        "system": system,
        "messages": [{"role": "user", "content": [*map(image_block, images), {"type": "text", "text": question}]}],
        "tools": [{"name": "bash", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "any" if demand == "call" else "auto"},
        "output_config": {"format": ANSWER if demand == "json" else None},
    }


def responses(system: str, question: str, images: list[str], demand: str) -> tuple[str, Json]:
    parts: list[Json] = [{"type": "input_image", "image_url": "data:image/png;base64," + one} for one in images]
    return "/v1/responses", {
        "instructions": system,
        "input": [{"role": "user", "content": [*parts, {"type": "input_text", "text": question}]}],
        "tools": [{"type": "function", "name": "bash", "parameters": PARAMETERS}],
        "tool_choice": "required" if demand == "call" else "auto",
        "text": {"format": ANSWER if demand == "json" else None},
    }


def completion(system: str, question: str, _images: list[str], _demand: str) -> tuple[str, Json]:
    return "/v1/completions", {"prompt": f"{system}\n{question}", "logprobs": 1}


def count_tokens(system: str, question: str, images: list[str], demand: str) -> tuple[str, Json]:
    return "/v1/messages/count_tokens", messages(system, question, images, demand)[1]


def request(seed: int) -> tuple[str, bytes]:
    """It has the opening of a twentieth of the others. One in four chats has an image or two."""
    rng = random.Random(seed)
    system = " ".join(random.Random(seed % 20).choices(WORDS, k=30))
    question = " ".join(rng.choices(WORDS, k=rng.randrange(1, 40)))
    images = [png(rng.randrange(100), 96, 64) for _ in range(rng.choice([0] * 6 + [1, 2]))]
    protocol = rng.choices([chat, messages, responses, completion, count_tokens], [6, 5, 5, 3, 1])[0]
    route, body = protocol(system, question, images, rng.choice(["text", "text", "call", "json"]))
    sampling = {"temperature": rng.choice([0, 0.8]), "seed": seed}
    body |= {"max_tokens": rng.randrange(1, 40), "stream": rng.random() < 0.5, **sampling}
    return route, json.dumps(body).encode()


def lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: lasting(member) for key, member in value.items() if key not in VARYING}
    return [lasting(item) for item in value] if isinstance(value, list) else value


def answer(reply: bytes) -> list[Any]:
    """Every event of a stream but its signs of life, or else the whole reply."""
    events = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: {")]
    parts = [lasting(json.loads(part)) for part in events or [reply]]
    return [part for part in parts if part.get("type") not in ("ping", "response.in_progress")]
