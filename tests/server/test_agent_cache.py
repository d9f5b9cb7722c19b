"""An agent's loop on Qwen3.5's real template must find each turn's prompt in the cache at the next turn."""

import itertools

import pytest

from tests.support import tiny
from tests.support.agents import PARAMETERS, PUPPET, THINKING, connect, prompt_len, saying
from tests.support.serving import serve

pytestmark = pytest.mark.slow

BLOCK = 32
CALL = "<tool_call>\n<function=ship>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>"
SAY = f"Hm.\n</think>\n\n{CALL}"
FUNCTION = {"name": "ship", "parameters": PARAMETERS}


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    folder = tiny.copy(tiny.build("qwen3_5", max_position_embeddings=6144), tmp_path_factory.mktemp("model"))
    template = shared / "models/Qwen3.5-27B/chat_template.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text())
    flags = (
        f"--max-model-len 6144 --max-num-seqs 2 --block-size {BLOCK} --enforce-eager --served-model-name tiny"
    )
    with serve(folder, *flags.split(), *PUPPET) as server:
        yield server


# Each loop yields the number of prompt tokens in a turn, and how many of them were cached.


def chat_loop(server, history, reminders):
    tools = [{"type": "function", "function": FUNCTION}]
    for reminder in reminders:
        reply = server.client.chat.completions.create(messages=history, tools=tools, **saying(SAY))
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sent"}
        history += [message, result, reminder]
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses_loop(server, history, reminders):
    tools = [{"type": "function", **FUNCTION}]
    for reminder in reminders:
        reply = server.client.responses.create(input=history, tools=tools, **saying(SAY))
        result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "Sent"}
        history += [*reply.output, result, reminder]
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def messages_loop(server, history, reminders):
    system = history.pop(0)["content"]
    fields = {
        "tools": [{"name": "ship", "input_schema": PARAMETERS}],
        "thinking": THINKING,
        "max_tokens": 32000,
    }
    for reminder in reminders:
        reply = connect(server).messages.create(system=system, messages=history, **fields, **saying(SAY))
        blocks = [{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Sent"}]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": blocks}]
        if reminder["role"] == "user":
            blocks.append({"type": "text", "text": reminder["content"]})
        else:
            history.append(reminder)
        yield prompt_len(reply), reply.usage.cache_read_input_tokens


@pytest.mark.parametrize(
    "loop, role",
    [
        (chat_loop, "system"),
        (responses_loop, "developer"),
        (messages_loop, "system"),
        (messages_loop, "user"),
    ],
)
def test_each_turn_finds_the_last_prompt_in_the_cache(server, loop, role):
    history = [
        {"role": "system", "content": f"{loop.__name__} with {role} reminders"},
        {"role": "user", "content": "Ship."},
    ]
    reminders = [
        {"role": role, "content": f"<system-reminder>Turn {turn}</system-reminder>"} for turn in range(10)
    ]
    turns = list(loop(server, history, reminders))
    missed = [last_prompt - cached for (last_prompt, _), (_, cached) in itertools.pairwise(turns)]
    assert max(missed) <= BLOCK
