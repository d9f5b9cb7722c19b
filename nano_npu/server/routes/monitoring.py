"""`/health` and `/metrics`, which need no API key."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nano_npu.server.metrics import OfModel
from nano_npu.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.engine.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        labelled = OfModel(service.engine.metrics.registry, service.model_name(None))
        return Response(generate_latest(labelled), media_type=CONTENT_TYPE_LATEST)
