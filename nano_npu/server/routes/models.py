"""`/v1/models`: the one model, under each of its names."""

import time

from fastapi import FastAPI, Request, Response

from nano_npu.server.service import Service
from nano_npu.server.transport import json_response


def add_routes(app: FastAPI, service: Service) -> None:
    about = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nano-npu",
        "max_model_len": service.jobs.max_model_len,
    }
    models = {name: {"id": name, **about} for name in service.config.served_model_name}

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        service.authorize(request)
        return json_response({"object": "list", "data": list(models.values())})

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        service.authorize(request)
        return json_response(models[service.model_name(name)])
