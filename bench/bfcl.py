"""Scores a server's tool calls on single-turn samples of BFCL, with BFCL's own checker.

It needs `pip install bfcl-eval==2026.3.23 soundfile`, and works with any server that speaks OpenAI's chat completions.
"""

import argparse
import json
import random
import sys
import urllib.error
import urllib.request
from typing import Any

from bfcl_eval.constants.enums import Language, ModelStyle
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker
from bfcl_eval.model_handler.utils import convert_to_tool
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry

CATEGORIES = ["simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance"]
# The checker takes a model's name only to learn that dots in function names were sent as underscores.
NAMING_RULES_OF = "gpt-4o-2024-11-20-FC"
MAX_TOKENS = 400

Json = dict[str, Any]


def ask(url: str, sample: Json) -> Json:
    """Returns the reply's message. A refusal counts as a reply without calls."""
    body = {
        "messages": sample["question"][0],
        "tools": convert_to_tool(sample["function"], GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS),
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request) as reply:
            message: Json = json.load(reply)["choices"][0]["message"]
            return message
    except urllib.error.HTTPError as refusal:
        return {"refusal": refusal.read().decode()}


def is_right(category: str, sample: Json, message: Json, answers: dict[str, Any]) -> bool:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if category == "irrelevance":
        return not functions
    try:
        calls = [{function["name"]: json.loads(function["arguments"])} for function in functions]
    except json.JSONDecodeError:
        return False
    verdict = ast_checker(sample["function"], calls, answers[sample["id"]], Language.PYTHON, category, NAMING_RULES_OF)
    return bool(verdict["valid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080")
    parser.add_argument("--each", type=int, default=20, help="samples from each of the five categories")
    parser.add_argument("--skip", type=int, default=0, help="samples to pass over first, to get a set for tuning")
    options = parser.parse_args()

    total = 0
    for category in CATEGORIES:
        samples = load_dataset_entry(category)
        random.Random(0).shuffle(samples)
        truths = [] if category == "irrelevance" else load_ground_truth_entry(category)
        answers = {truth["id"]: truth["ground_truth"] for truth in truths}
        score = 0
        for sample in samples[options.skip : options.skip + options.each]:
            message = ask(options.url, sample)
            right = is_right(category, sample, message, answers)
            print(json.dumps({"id": sample["id"], "right": right, "message": message}), file=sys.stderr)
            score += right
        print(f"{category}: {score} of {options.each}", flush=True)
        total += score
    print(f"all: {total} of {options.each * len(CATEGORIES)}")


if __name__ == "__main__":
    main()
