"""A template, a tool and clients for the tests of agents."""

import json

import anthropic
import pydantic

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %};{% endfor %}{% if enable_thinking is false %}<think></think>{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]


class Order(pydantic.BaseModel):
    count: int


class Receipt(pydantic.BaseModel):
    shipped: bool


PARAMETERS = Order.model_json_schema() | {"additionalProperties": False}
CALL = '<tool_call>\n{"name": "ship", "arguments": {"count":2}}\n</tool_call>'
THOUGHT = "<think>Hm.</think>"


def saying(text, **wishes):
    return {"model": "tiny", "extra_body": {"vllm_xargs": {"say": text, **wishes}}}


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


PUPPET = ("--logits-processors", "tests.support.puppet:Puppet")
THINKING = {"type": "enabled", "budget_tokens": 1024}


def connect(server, key="secret"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120, http_client=http)


def prompt_len(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens
