"""From the engine's updates to OpenAI's replies. A whole reply is the stream's one and only chunk."""

import codecs
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from nano_npu.request import Logprobs
from nano_npu.server.engine_client import EngineClient, RequestStream
from nano_npu.server.jobs import Job
from nano_npu.server.parsers import Parser
from nano_npu.server.protocol import ApiError, StreamOptions
from nano_npu.text.outputs import Completion
from nano_npu.text.tokenizer import Tokenizer

Json = dict[str, Any]


def _finite(logprob: float) -> float:
    return max(-9999.0, logprob)  # JSON has no infinity


class Choice(Completion):
    """One sequence of a reply, and how much of it has been sent."""

    def __init__(self, tokenizer: Tokenizer, job: Job, index: int) -> None:
        super().__init__(tokenizer, job.params, job.prompts[index // job.params.n].token_ids)
        self.job = job
        self.index = index
        self.num_sent = 0

    def chunk(self, text: str) -> Json:
        """An entry of `choices`, for `text` and the tokens that came since the last one."""
        new = slice(self.num_sent, 0 if self.job.echo_only else None)
        chunk: Json = {
            "index": self.index,
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
        }
        chunk |= self._shape(text, self.token_ids[new], None if self.logprobs is None else self.logprobs[new])
        if self.job.body.return_token_ids:
            chunk["token_ids"] = self.token_ids[new]
            chunk["prompt_token_ids"] = None if self.num_sent else self.prompt_token_ids
        if self.job.body.prompt_logprobs is not None and not self.num_sent:
            chunk["prompt_logprobs"] = [found and self._ranked(found) for found in self.prompt_logprobs or ()]
        self.num_sent = len(self.token_ids)
        return chunk

    def _shape(self, text: str, tokens: list[int], logprobs: list[Logprobs] | None) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """A name that no other token has, as clients use it as a key."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _ranked(self, found: Logprobs) -> dict[int, Json]:
        return {
            token: {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._name(token)}
            for token, (logprob, rank) in found.items()
        }


class TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, job: Job, index: int) -> None:
        super().__init__(tokenizer, job, index)
        self.offset = 0  # in characters, of the next token
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")

    def _shape(self, text: str, tokens: list[int], logprobs: Sequence[Logprobs | None] | None) -> Json:
        shape: Json = {"text": "", "finish_reason": "length"} if self.job.echo_only else {"text": text}
        echo = self.job.echoes[self.index // self.params.n] if self.job.echoes and not self.num_sent else None
        shape["text"] = (echo or "") + shape["text"]
        if logprobs is None:
            return shape | {"logprobs": None}
        special = self.tokenizer.special_ids
        offsets = []
        if echo is not None:
            unseen = frozenset(token for token in special if self._name(token) not in echo)  # such as BOS
            offsets = self._offsets(self.prompt_token_ids, unseen)
            self.offset = len(echo)
        offsets += self._offsets(tokens, special if self.params.skip_special_tokens else frozenset())
        if echo is not None:
            tokens, logprobs = [*self.prompt_token_ids, *tokens], [*(self.prompt_logprobs or ()), *logprobs]
        chosen = [
            found and _finite(found[token].logprob) for token, found in zip(tokens, logprobs, strict=True)
        ]
        top = [
            found and {self._name(key): _finite(found[key].logprob) for key in found} for found in logprobs
        ]
        names = [self._name(token) for token in tokens]
        table = {"tokens": names, "token_logprobs": chosen, "top_logprobs": top, "text_offset": offsets}
        return shape | {"logprobs": table}

    def _offsets(self, tokens: Sequence[int], unseen: frozenset[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.offset)
            if token not in unseen:
                self.offset += len(self.characters.decode(self.tokenizer.token_bytes(token)))
        return offsets


class ChatChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, job: Job, index: int) -> None:
        super().__init__(tokenizer, job, index)
        self.parser = replace(job.parser or Parser())
        self.num_calls = 0

    def _shape(self, text: str, tokens: list[int], logprobs: list[Logprobs] | None) -> Json:
        delta = self.parser.feed(text, final=self.finish_reason is not None)
        stream = self.job.body.stream
        message: Json = {} if self.num_sent else {"role": "assistant"}
        if delta.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        for call in delta.calls:
            if self.num_calls and getattr(self.job.body, "parallel_tool_calls", None) is False:
                break
            entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(
                entry | {"index": self.num_calls} if stream else entry
            )
            self.num_calls += 1
        message["content"] = delta.content or (None if delta.calls or delta.reasoning else "")

        shape: Json = {"delta" if stream else "message": message, "logprobs": None}
        if logprobs is not None:
            shape["logprobs"] = {"content": list(map(self._position, tokens, logprobs))}
        if self.num_calls and self.finish_reason == "stop":
            shape["finish_reason"] = "tool_calls"
        return shape

    def _position(self, chosen: int, found: Logprobs) -> Json:
        def entry(token: int) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": _finite(found[token].logprob), "bytes": data}

        return entry(chosen) | {
            "top_logprobs": [entry(token) for token in list(found)[: self.params.logprobs]]
        }


class Reply:
    def __init__(
        self, job: Job, model: str, tokenizer: Tokenizer, engine: EngineClient, ticket: RequestStream
    ) -> None:
        self.job = job
        self.engine = engine
        self.ticket = ticket
        if job.parser:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if job.body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self.head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        make = ChatChoice if job.parser else TextChoice
        self.choices = [make(tokenizer, job, index) for index in range(len(ticket.ids))]

    async def whole(self) -> Json:
        async for _ in self._progress():
            pass
        choices = [choice.chunk(choice.text) for choice in self.choices]
        reply = self.head | {"choices": choices, "usage": self._usage()}
        if self.job.parser:  # where vLLM puts them in a chat
            reply |= {
                key: choices[0][key] for key in ("prompt_logprobs", "prompt_token_ids") if key in choices[0]
            }
        return reply

    async def stream(self) -> AsyncIterator[str]:
        """Server-sent events: a chunk for each step, or for several if the client is behind."""
        options = self.job.body.stream_options or StreamOptions()
        try:
            async for news in self._progress():
                usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                yield "".join(
                    _event(self.head | {"choices": [one.chunk(text)]} | usage) for one, text in news
                )
            ending = (
                _event(self.head | {"choices": [], "usage": self._usage()}) if options.include_usage else ""
            )
        except ApiError as error:
            ending = _event(error.body)
        yield ending + "data: [DONE]\n\n"

    async def _progress(self) -> AsyncIterator[list[tuple[Choice, str]]]:
        """The choices that have moved, each with its new text, until all have ended."""
        while not all(choice.finish_reason for choice in self.choices):
            news: dict[Choice, str] = {}
            for update in await self.ticket.take():
                choice = self.choices[update.request_id - self.ticket.ids.start]
                if not choice.finish_reason:
                    news[choice] = news.get(choice, "") + choice.feed(update)
                    if choice.error:
                        raise ApiError(500, choice.error)
                    if choice.finish_reason:  # the engine knows nothing of stop strings
                        self.engine.drop([update.request_id], choice.finish_reason)
            if news:
                yield list(news.items())

    def _usage(self) -> Json:
        firsts = self.choices[:: self.job.params.n]
        prompt = sum(len(choice.prompt_token_ids) for choice in firsts)
        output = 0 if self.job.echo_only else sum(len(choice.token_ids) for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in firsts)},
        }


def _event(content: Json) -> str:
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
