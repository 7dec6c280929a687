"""An agent's loop with the official openai package. Usage: tool_loop.py URL KEY"""

import json
import sys

import openai
import pydantic

url, key = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
model = client.models.list().data[0].id
assert client.models.retrieve(model).id == model
parameters = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
tools = [{"type": "function", "function": {"name": "bash", "parameters": parameters}}]
messages = [{"role": "user", "content": "The date parser drops the time zone. Find out why."}]

last_prompt, ids = 0, set()
for turn in range(4):
    request = {"model": model, "messages": messages, "tools": tools, "temperature": 0, "max_completion_tokens": 400}
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        reply = stream.get_final_completion()
    choice, whole = reply.choices[0], client.chat.completions.create(**request).choices[0]
    assert choice.finish_reason == whole.finish_reason == "tool_calls", choice
    assert len(deltas) > 2 and reply.usage.prompt_tokens_details.cached_tokens >= last_prompt - 8, reply.usage
    last_prompt = reply.usage.prompt_tokens

    messages.append(choice.message)
    for call, twin in zip(choice.message.tool_calls, whole.message.tool_calls, strict=True):
        assert (call.function.name, call.function.arguments) == ("bash", twin.function.arguments) and call.id not in ids
        assert isinstance(json.loads(call.function.arguments)["command"], str)
        ids.add(call.id)
        result = f"<returncode>0</returncode>\n<output>\nparser{turn}.py\n</output>"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


class Verdict(pydantic.BaseModel):
    is_fixed: bool
    files: int = pydantic.Field(ge=1, le=5)


parsed = client.chat.completions.parse(model=model, messages=messages, response_format=Verdict, temperature=0)
assert isinstance(parsed.choices[0].message.parsed, Verdict)

for error, call in [
    (openai.BadRequestError, lambda: client.chat.completions.create(model=model, messages=messages, n=0)),
    (openai.AuthenticationError, lambda: client.with_options(api_key="wrong").models.list()),
]:
    try:
        call()
    except error:
        continue
    raise AssertionError(f"no {error.__name__}")
