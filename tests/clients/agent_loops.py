"""Five tool turns and an answer with each SDK, against the reciting model. Usage: agent_loops.py URL KEY CONTEXT"""

import asyncio
import os
import sys

url, key, context = sys.argv[1:]
os.environ |= {
    "OPENAI_BASE_URL": f"{url}/v1",
    "OPENAI_API_KEY": key,
    "ANTHROPIC_BASE_URL": url,
    "ANTHROPIC_API_KEY": key,
    # Neither package may reach for the network.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}

import agents  # noqa: E402
import anthropic  # noqa: E402
import litellm  # noqa: E402
import openai  # noqa: E402
import pydantic_ai  # noqa: E402

TASK = "Take every step."
ANSWER = "All five steps are done."
# An agent's instructions are long. Without them, each turn's new tokens would be more than 5% of its prompt.
INSTRUCTIONS = "You are a careful agent, and you take one step at a time. " * 100
places = []


def step(place: str) -> str:
    """Takes the next step."""
    places.append(place)
    return f"step-{len(places)}"


def check(name, answer, prompts_and_cached):
    shares = [cached / prompt for prompt, cached in prompts_and_cached[1:]]
    assert (answer, places, len(shares)) == (ANSWER, ["north"] * 5, 5), (name, answer, places, shares)
    assert min(shares) >= 0.95, (name, prompts_and_cached)
    print(f"{name}: at least {min(shares):.1%} of each later prompt was cached")
    places.clear()


def instructions(name):
    """Each client starts differently, so that none finds another's history in the cache."""
    return f"{name}. {INSTRUCTIONS}"


async def with_agents_sdk(name, is_streamed):
    agent = agents.Agent(name="Walker", instructions=instructions(name), tools=[agents.function_tool(step)])
    if is_streamed:
        result = agents.Runner.run_streamed(agent, TASK)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, TASK)
    usages = [response.usage for response in result.raw_responses]
    check(name, result.final_output, [(one.input_tokens, one.input_tokens_details.cached_tokens) for one in usages])


async def with_pydantic_ai(provider, is_streamed):
    name = f"pydantic-ai with {provider}" + ", streamed" * is_streamed
    agent = pydantic_ai.Agent(f"{provider}:eitri", instructions=instructions(name), tools=[step])
    if is_streamed:
        async with agent.run_stream(TASK) as result:
            answer = await result.get_output()
    else:
        result = await agent.run(TASK)
        answer = result.output
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    check(name, answer, [(one.input_tokens, one.cache_read_tokens) for one in usages])


def with_anthropic():
    client = anthropic.Anthropic(max_retries=0, _strict_response_validation=True)
    tools = [{"name": "step", "input_schema": {"type": "object", "properties": {"place": {"type": "string"}}}}]
    messages = [{"role": "user", "content": TASK}]
    request = {"model": "eitri", "system": instructions("anthropic"), "tools": tools, "messages": messages}
    usages = []
    while True:
        with client.messages.stream(**request, max_tokens=100) as stream:
            reply = stream.get_final_message()
        prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert client.messages.count_tokens(**request).input_tokens == prompt
        usages.append((prompt, reply.usage.cache_read_input_tokens))
        thought, last = reply.content
        assert thought.thinking == "I should take the next step." and thought.signature
        if reply.stop_reason != "tool_use":
            return check("anthropic", last.text, usages)
        result = {"type": "tool_result", "tool_use_id": last.id, "content": step(**last.input)}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


def check_shapes_of_responses():
    """The package validates each event against OpenAI's types."""
    client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
    function = {"type": "function", "name": "step", "parameters": {}, "strict": False}
    for text, tool in [(TASK, function), (TASK, {"type": "custom", "name": "step"}), ("step-5", function)]:
        events = list(client.responses.create(model="eitri", input=text, tools=[tool], stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        with client.responses.stream(model="eitri", input=text, tools=[tool]) as stream:
            assert len(stream.get_final_response().output) == 2


def check_overflows():
    messages = [{"role": "user", "content": "word " * int(context)}]
    for provider, base in [("openai", f"{url}/v1"), ("anthropic", url)]:
        for is_streamed in [False, True]:
            try:
                list(litellm.completion(f"{provider}/eitri", messages, api_base=base, stream=is_streamed))
            except litellm.ContextWindowExceededError:
                continue
            raise AssertionError(f"LiteLLM saw no overflow through {provider}")


async def main():
    for is_streamed in [False, True]:
        await with_agents_sdk("Agents SDK" + ", streamed" * is_streamed, is_streamed)
        for provider in ["openai", "openai-chat", "anthropic"]:
            await with_pydantic_ai(provider, is_streamed)


asyncio.run(main())
with_anthropic()
check_shapes_of_responses()
check_overflows()
