"""`/v1/chat/completions`."""

import uuid
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from nano_npu.request import Logprobs
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.parsers import Delta, ToolCall
from nano_npu.server.protocol import ChatBody
from nano_npu.server.replies import Choice, ChoicesReply, json_logprob
from nano_npu.server.service import Service, route
from nano_npu.server.transport import Json
from nano_npu.text.outputs import ChatParams, Completion

_PROMPT_KEYS = ("prompt_logprobs", "prompt_token_ids")
_FINISH_KEYS = ("finish_reason", "stop_reason")


@route("POST", "/v1/chat/completions")
async def chat(service: Service, request: Request) -> Response:
    return await ChatReply(service, await service.generate(request, ChatBody, make_job)).response()


def make_job(jobs: JobMaker, body: ChatBody) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs set to true")
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = jobs.sampling_params(body, num_prompts=1, max_tokens=body.max_tokens, logprobs=logprobs)

    chat, parser = jobs.conversations.prepare(body, params)
    params = ChatParams(
        **vars(params),
        begins_message=not body.continue_final_message,
        may_think=parser.may_think,
        thinking=parser.thinking,
    )
    return jobs.make(body, [chat], params)._replace(parser=parser)


class ReplyReader:
    """Splits one sequence's text into reasoning, content and as many tool calls as the request allows."""

    def __init__(self, job: Job) -> None:
        assert job.parser
        self.parser = replace(job.parser)
        self.one_call_only = job.body.parallel_tool_calls is False
        self.num_calls = 0

    def feed(self, text: str, final: bool) -> Delta:
        delta = self.parser.feed(text, final)
        if self.one_call_only:
            delta.calls = delta.calls[: 1 - self.num_calls]
        self.num_calls += len(delta.calls)
        return delta


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class ChatChoice(Choice):
    """An assistant's message: reasoning, content and tool calls."""

    def __init__(self, index: int, completion: Completion, job: Job) -> None:
        super().__init__(index, completion, job)
        self.reader = ReplyReader(job)

    def stream_chunks(self, text: str) -> list[Json]:
        """Send the role in a first chunk of its own, and the finish_reason in a last chunk of its own.

        OpenAI's client needs both. It counts the logprobs of a choice's first chunk twice. It also never
        reports the end of a tool call that shares a chunk with the finish_reason.
        """
        is_first = self.is_first_chunk
        chunk = self.chunk(text)
        chunks = [chunk]
        if is_first:
            chunks.insert(0, self._split_off(chunk, _PROMPT_KEYS, delta={"role": "assistant", "content": ""}))
        if chunk["finish_reason"]:
            chunks.append(self._split_off(chunk, _FINISH_KEYS, delta={}))
        return chunks

    def _split_off(self, chunk: Json, keys: tuple[str, ...], delta: Json) -> Json:
        """Move the values of `keys` from `chunk` into a new chunk that has no tokens."""
        part: Json = {"index": self.index, "delta": delta, "logprobs": None, **dict.fromkeys(_FINISH_KEYS)}
        if self.body.return_token_ids:
            part |= {"token_ids": [], "prompt_token_ids": None}
        for key in keys:
            if key in chunk:
                part[key] = chunk[key]
                chunk[key] = None
        return part

    def _content(self, text: str, token_ids: list[int], logprobs: list[Logprobs] | None) -> Json:
        finish_reason = self.completion.finish_reason
        delta = self.reader.feed(text, final=finish_reason is not None)
        key = "delta" if self.body.stream else "message"
        content: Json = {key: self._message(delta), "logprobs": None}
        if logprobs is not None:
            content["logprobs"] = {"content": list(map(self._position, token_ids, logprobs))}
        if self.reader.num_calls and finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        if not self.body.stream:
            message["role"] = "assistant"
        if delta.reasoning:  # some clients read one name, and some the other
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        for index, call in enumerate(delta.calls, start=self.reader.num_calls - len(delta.calls)):
            message.setdefault("tool_calls", []).append(self._tool_call(index, call))
        message["content"] = delta.content
        if not delta.content and (delta.calls or delta.reasoning):
            message["content"] = None
        return message

    def _tool_call(self, index: int, call: ToolCall) -> Json:
        entry: Json = {"id": new_call_id(), "type": "function", "function": call._asdict()}
        if self.body.stream:
            entry["index"] = index
        return entry

    def _position(self, sampled: int, logprobs: Logprobs) -> Json:
        top_tokens = list(logprobs)[: self.completion.params.logprobs]
        top_logprobs = [self._logprob_entry(token, logprobs) for token in top_tokens]
        return self._logprob_entry(sampled, logprobs) | {"top_logprobs": top_logprobs}

    def _logprob_entry(self, token: int, logprobs: Logprobs) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": json_logprob(logprobs, token),
            "bytes": list(self.tokenizer.token_bytes(token)),
        }


class ChatReply(ChoicesReply):
    """A chat's reply. A non-streaming one repeats the prompt's fields at its top level, as vLLM does."""

    choice_class = ChatChoice
    id_prefix = "chatcmpl"
    final_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def final_json(self) -> Json:
        reply = super().final_json()
        first_choice = reply["choices"][0]
        for key in _PROMPT_KEYS:
            if key in first_choice:
                reply[key] = first_choice[key]
        return reply
