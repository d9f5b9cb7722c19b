"""The routes that generate nothing: health, metrics, profiles, the list of models, and tokenising."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from nano_npu.config import check_number
from nano_npu.request import extreme_ids
from nano_npu.server.channel import start_profile, stop_profile
from nano_npu.server.jobs import JobMaker
from nano_npu.server.metrics import OfModel
from nano_npu.server.protocol import DetokenizeBody, TokenizeBody
from nano_npu.server.service import Service, route
from nano_npu.server.transport import ApiError, Json, json_response


@route("GET", "/health", "/health_generate", needs_key=False)
async def health(service: Service, request: Request) -> Response:
    service.engine.check_alive()
    return Response()


@route("GET", "/metrics", needs_key=False)
async def metrics(service: Service, request: Request) -> Response:
    labelled = OfModel(service.engine.metrics.registry, service.model_name(None))
    return Response(generate_latest(labelled), media_type=CONTENT_TYPE_LATEST)


@route("POST", "/start_profile", "/stop_profile")
async def profile(service: Service, request: Request) -> Response:
    folder = service.config.profile_folder
    if not folder:
        raise ApiError(404, "profiling is off; start the server with --profile-folder")
    call = (start_profile, folder) if request.url.path == "/start_profile" else (stop_profile,)
    await service.engine.call("on_every_rank", *call)
    return Response()


@route("GET", "/v1/models")
async def list_models(service: Service, request: Request) -> Response:
    models = [_model(service, name) for name in dict.fromkeys(service.config.served_model_name)]
    return json_response({"object": "list", "data": models})


@route("GET", "/v1/models/{name:path}")
async def get_model(service: Service, request: Request) -> Response:
    return json_response(_model(service, request.path_params["name"]))


def _model(service: Service, name: str) -> Json:
    return {
        "id": service.model_name(name),
        "object": "model",
        "created": service.started,
        "owned_by": "nano-npu",
        "max_model_len": service.jobs.max_model_len,
    }


@route("POST", "/tokenize", "/v1/tokenize")
async def tokenize(service: Service, request: Request) -> Response:
    return await service.prepare(request, TokenizeBody, _tokenize)


def _tokenize(jobs: JobMaker, body: TokenizeBody) -> Response:
    if (body.prompt is not None) == bool(body.messages):
        raise ValueError("give either prompt or messages")
    if body.prompt is None:
        chat = jobs.conversations.render(body)
        jobs.check_text_size(chat.text)
        token_ids = jobs.prompt_builder.from_rendered(chat).token_ids
    else:
        jobs.check_text_size(body.prompt)
        token_ids = jobs.tokenizer.encode(body.prompt, body.add_special_tokens)
    backend = jobs.tokenizer.require("/tokenize")
    reply = {
        "count": len(token_ids),
        "max_model_len": jobs.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(backend.id_to_token, token_ids)) if body.return_token_strs else None,
    }
    return json_response(reply)


@route("POST", "/detokenize")
async def detokenize(service: Service, request: Request) -> Response:
    return await service.prepare(request, DetokenizeBody, _detokenize)


def _detokenize(jobs: JobMaker, body: DetokenizeBody) -> Response:
    check_number("the number of tokens", len(body.tokens), 0, jobs.max_text_bytes, whole=True)
    for extreme in extreme_ids("tokens", body.tokens):
        check_number("each id in tokens", extreme, 0, jobs.model_config.vocab_size - 1, whole=True)
    backend = jobs.tokenizer.require("/detokenize")
    # Unlike `decode`, this call releases the GIL.
    (text,) = backend.decode_batch([body.tokens], skip_special_tokens=False)
    return json_response({"prompt": text})
