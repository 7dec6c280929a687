"""Compares a server's choice of a checkpoint's templates with transformers'. Usage: named_templates.py URL FOLDER"""

import json
import sys
import urllib.request

from transformers import AutoTokenizer

url, folder = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
messages = [{"role": "user", "content": "Hello"}]

prompts = []
for tools in [None, [{"type": "function", "function": {"name": "bash"}}]]:
    body = json.dumps({"messages": messages, "tools": tools}).encode()
    with urllib.request.urlopen(f"{url}/apply-template", body) as reply:
        prompts.append(json.load(reply)["prompt"])
    expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
    assert prompts[-1] == expected, f"{prompts[-1]!r} is not {expected!r}"
assert prompts[0] != prompts[1]
