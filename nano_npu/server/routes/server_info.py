"""What SGLang's clients ask beside `/generate`: about the model and the server, and to flush the cache."""

from fastapi import FastAPI, Request, Response

from nano_npu.server.errors import ApiError
from nano_npu.server.service import Service
from nano_npu.server.transport import Json, json_response


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/get_model_info")
    @app.get("/model_info")
    async def model_info(request: Request) -> Response:
        service.authorize(request)
        return json_response(_model_info(service))

    @app.get("/get_server_info")
    @app.get("/server_info")
    async def server_info(request: Request) -> Response:
        service.authorize(request)
        return json_response(_model_info(service) | _server_info(service))

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache(request: Request) -> Response:
        service.authorize(request)
        if not await service.engine.reset_prefix_cache():
            raise ApiError(400, "the cache was not flushed, as requests are running; try again when idle")
        return Response("Cache flushed.\n", media_type="text/plain")


def _model_info(service: Service) -> Json:
    return {
        "model_path": service.engine.config.model,
        "tokenizer_path": service.engine.config.model,
        "served_model_name": service.model_name(None),
        "is_generation": True,
        "has_image_understanding": service.jobs.prompt_builder.takes_images,
    }


def _server_info(service: Service) -> Json:
    config = service.engine.config
    stats = service.engine.metrics.stats
    cache_tokens = stats["total_blocks"] * config.block_size // config.dp_size  # of one attention group

    state: Json = {"memory_usage": {"token_capacity": cache_tokens}}
    if config.has_draft_head and stats["draft_tokens"]:  # a head, unlike n-grams, always fills its chain
        acceptance = stats["accepted_tokens"] / stats["draft_tokens"]
        state["avg_spec_accept_length"] = 1 + acceptance * config.num_drafts
    return {
        "tp_size": config.tp_size,
        "dp_size": config.dp_size,
        "page_size": config.block_size,
        "context_length": service.jobs.max_model_len,
        "max_req_input_len": service.jobs.max_model_len - 1,
        "max_total_num_tokens": cache_tokens,
        "disable_radix_cache": not config.enable_prefix_caching,
        "internal_states": [state],
    }
