"""The server's options. Each is, with dashes, a flag of `serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nano_npu.config import check_number, flag


@dataclass(frozen=True)
class ServerConfig:
    """Where the server listens, whom it answers, and the limits on a request."""

    host: str = flag("127.0.0.1", "the address to listen on")
    port: int = flag(8000, "0 takes any free port")
    served_model_name: Sequence[str] = flag((), "the model's names in the API; default: --model")
    api_key: str | None = flag(None, "the key that clients must send; default: $NANO_NPU_API_KEY")
    allowed_origins: Sequence[str] = flag((), "origins whose pages may call the API from a browser, or *")
    chat_template: str | None = flag(None, "a Jinja file or text, in place of the model's own")
    default_chat_template_kwargs: dict[str, Any] | None = flag(  # noqa: RUF009
        None, "variables of the chat template, which a request may override"
    )
    tool_call_format: str | None = flag(None, "how the model writes calls; default: from its chat template")
    reasoning: bool = flag(False, "read <think> tags as reasoning, even if the chat template has none")
    allowed_media_domains: Sequence[str] = flag((), "hosts that image URLs may be fetched from")
    max_body_mib: float = flag(32.0, "the size of a request's body")
    max_choices: int = flag(128, "prompts times n in one request")
    max_logprobs: int = flag(20, "top logprobs at each position")
    max_queue: int = flag(4096, "sequences that may be waiting or running")
    max_request_memory_mib: float = flag(4096.0, "what all open requests may hold in the HTTP process")
    client_timeout: float = flag(65.0, "seconds that a client may keep a connection waiting")
    drain_timeout: float = flag(30.0, "seconds that open requests get to finish after SIGTERM")
    log_interval: float = flag(10.0, "seconds between status lines")

    def __post_init__(self) -> None:
        check_number("port", self.port, 0, 65535, whole=True)
        check_number("max_body_mib", self.max_body_mib, 0.001)
        check_number("max_choices", self.max_choices, 1, whole=True)
        check_number("max_logprobs", self.max_logprobs, 0, whole=True)
        check_number("max_queue", self.max_queue, 1, whole=True)
        check_number("max_request_memory_mib", self.max_request_memory_mib, 1)
        check_number("client_timeout", self.client_timeout, 1)
        check_number("drain_timeout", self.drain_timeout, 0)
        check_number("log_interval", self.log_interval, 0.1)
        if self.api_key == "":
            raise ValueError("the API key is empty; give one, or unset --api-key and NANO_NPU_API_KEY")
