"""The application: every family of routes, and one way to answer a failure."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from nano_npu.server.errors import ApiError, client_has_gone, log_refusal
from nano_npu.server.routes import (
    chat,
    completions,
    generate,
    models,
    monitoring,
    responses,
    server_info,
    tokenize,
)
from nano_npu.server.service import Service
from nano_npu.server.transport import Accounting, json_response

_ROUTES = (chat, responses, completions, tokenize, models, monitoring, generate, server_info)


def create_app(service: Service) -> FastAPI:
    # Starlette logs the traceback of whatever only `Exception` catches, so the expected ones are named too.
    failures = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(failures, _error_response))
    app.add_middleware(Accounting, budget=service.budget)
    if origins := service.config.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for routes in _ROUTES:
        routes.add_routes(app, service)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = client_has_gone()
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    log_refusal(request.scope, error.status, error.cause)
    return json_response(error.body, error.status)
