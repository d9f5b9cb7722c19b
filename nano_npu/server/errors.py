"""Failures, as OpenAI's API reports them."""

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Raised anywhere in the HTTP process, it becomes the reply, or the last event of a stream."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": _error_type(status), "param": param, "code": code}}


def client_has_gone() -> ApiError:
    return ApiError(499, "the client has gone")  # nginx's status for it; nobody is there to read it


def _error_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    return _ERROR_TYPES.get(status, "invalid_request_error")
