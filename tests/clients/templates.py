"""Compares a server's prompts with transformers'. Usage: templates.py URL CHECKPOINT TEMPLATE"""

import json
import sys
import urllib.request
from pathlib import Path

from transformers import AutoTokenizer

url, checkpoint, template = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(checkpoint)

AWKWARD = {
    "text": "<a href='x'>&\"\\/\x7f\x00\b\f\n\t é 東 🚀 \u2028",
    "numbers": [0, -7, 2**63, 1.0, -0.0, 0.1, 1e-4, 1e-5, 1.5e-7, 1e15, 1e16, 1.25e300],
    "nested": {"z": [], "a": {}, "m": [[True, False], {"none": None, "it's": 'a "b"\n'}]},
    "flag": True,
    "nothing": None,
    "ratio": 2.50,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "bash", "description": "Runs <it> & more", "parameters": {"type": "object"}},
    },
    {"type": "function", "function": {"name": "odd", "parameters": {"properties": {"p": {"default": AWKWARD}}}}},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, "id": "1"}


HISTORY = [
    say("system", " \x1c Write <tool_call> tags.\r\n\x85"),
    say("user", "\u00a0 Hello\u3000\x1f"),
    say("assistant", "<think>\nInline.\n</think>\n\nHi."),
    say("user", "Go on."),
    say("assistant", "", reasoning_content="\nLook.\n", tool_calls=[call("odd", AWKWARD), call("bash", {})]),
    say("tool", "one\n", tool_call_id="1"),
    say("tool", "", tool_call_id="1"),
    say("assistant", "Again.", tool_calls=[call("bash", {"command": " ls\n\n"})]),
    say("user", "<tool_response>\ntwo\n</tool_response>"),
    say("assistant", "Done.", reasoning_content="Fine."),
    say("user", ""),
]

for start, end in [(start, end) for start in (0, 1) for end in range(2, len(HISTORY) + 1)]:
    for tools in (None, TOOLS):
        for options in ({}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}):
            messages = HISTORY[start:end]
            expected = tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=Path(template).read_text(),
                add_generation_prompt=True,
                tokenize=False,
                **options,
            )
            sent = json.loads(json.dumps(messages))
            for function in (one["function"] for message in sent for one in message.get("tool_calls", [])):
                function["arguments"] = json.dumps(function["arguments"])
            body = {
                "messages": sent,
                "tools": tools,
                "chat_template_kwargs": options,
                "max_tokens": 1,
                "return_token_ids": True,
            }
            with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
                ids = json.load(reply)["prompt_token_ids"]
            assert tokenizer.decode(ids) == expected, f"{tokenizer.decode(ids)!r} is not\n{expected!r}"
            assert ids == tokenizer.encode(expected, add_special_tokens=False)
