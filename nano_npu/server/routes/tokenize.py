"""vLLM's `/tokenize` and `/detokenize`, which never reach the engine."""

from functools import partial

from fastapi import FastAPI, Request, Response

from nano_npu.config import check_number
from nano_npu.request import as_token_ids
from nano_npu.server.jobs import JobMaker
from nano_npu.server.protocol import DetokenizeBody, TokenizeBody
from nano_npu.server.service import Service
from nano_npu.server.transport import json_response


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.prepare(request, TokenizeBody, partial(_tokenize, service.jobs))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service.prepare(request, DetokenizeBody, partial(_detokenize, service.jobs))


def _tokenize(jobs: JobMaker, body: TokenizeBody) -> Response:
    has_prompt = body.prompt is not None
    if has_prompt == bool(body.messages):
        raise ValueError("give either prompt or messages")
    if body.prompt is None:
        chat = jobs.conversations.render(body)
        jobs.check_text_size(chat.text)
        token_ids = jobs.prompt_builder.from_rendered(chat).token_ids
    else:
        jobs.check_text_size(body.prompt)
        token_ids = jobs.tokenizer.encode(body.prompt, body.add_special_tokens)

    backend = jobs.tokenizer.require("/tokenize")
    token_strs = None
    if body.return_token_strs:
        token_strs = [backend.id_to_token(token) for token in token_ids]
    reply = {
        "count": len(token_ids),
        "max_model_len": jobs.max_model_len,
        "tokens": token_ids,
        "token_strs": token_strs,
    }
    return json_response(reply)


def _detokenize(jobs: JobMaker, body: DetokenizeBody) -> Response:
    check_number("the number of tokens", len(body.tokens), 0, jobs.max_text_bytes, whole=True)
    token_ids = as_token_ids("tokens", body.tokens)
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        check_number("each id in tokens", extreme, 0, jobs.model_config.vocab_size - 1, whole=True)
    backend = jobs.tokenizer.require("/detokenize")
    (text,) = backend.decode_batch(
        [token_ids], skip_special_tokens=False
    )  # unlike `decode`, it frees the GIL
    return json_response({"prompt": text})
