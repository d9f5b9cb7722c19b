"""Failures, as OpenAI's API reports them."""

import logging
from collections.abc import MutableMapping
from typing import Any

logger = logging.getLogger(__name__)

CLIENT_HAS_GONE = 499  # nginx's status for it; nobody is there to read it

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Raised anywhere in the HTTP process, it becomes the reply, or the last event of a stream."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.cause = code or _error_type(status)  # unlike the message and `param`, it never quotes the client
        self.body = {"error": {"message": message, "type": _error_type(status), "param": param, "code": code}}


def client_has_gone() -> ApiError:
    return ApiError(CLIENT_HAS_GONE, "the client has gone")


def log_refusal(scope: MutableMapping[str, Any], status: int, cause: str) -> None:
    """The one line that a refused or failed request leaves. It names our route, and not the path as sent."""
    if status == CLIENT_HAS_GONE or scope.get("is_logged"):
        return
    scope["is_logged"] = True
    route = scope["route"].path if "route" in scope else "no route"
    host, _ = scope.get("client") or ("an unknown host", None)
    logger.warning("refused a request from %s to %s: %d %s", host, route, status, cause)


def _error_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    return _ERROR_TYPES.get(status, "invalid_request_error")
