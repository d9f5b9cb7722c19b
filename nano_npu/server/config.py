"""The server's options. Each field is also a flag of `serve`, written with dashes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nano_npu.config import check_fields, flag


@dataclass(frozen=True)
class ServerConfig:
    """The server's address, access control, chat settings and limits."""

    host: str = flag("127.0.0.1", "the address to listen on")
    port: int = flag(8000, "0 takes any free port", high=65535)
    served_model_name: Sequence[str] = flag((), "the model's names in the API; default: --model")
    api_key: Sequence[str] = flag(
        (), "the keys that clients may send; default: $NANO_NPU_API_KEY or $VLLM_API_KEY"
    )
    allowed_origins: Sequence[str] = flag((), "origins whose pages may call the API from a browser, or *")
    chat_template: str | None = flag(None, "a Jinja file or text, in place of the model's own")
    default_chat_template_kwargs: dict[str, Any] | None = flag(  # noqa: RUF009
        None, "variables of the chat template, which a request may override"
    )
    tool_call_format: str | None = flag(None, "the tool call format; default: from the chat template")
    reasoning: bool = flag(False, "read <think> tags as reasoning, even if the chat template has none")
    allowed_media_domains: Sequence[str] = flag((), "hosts that image URLs may be fetched from")
    max_body_mib: float = flag(32.0, "the maximum size of a request's body", low=0.001)
    max_choices: int = flag(128, "the maximum of prompts times n in one request", low=1)
    max_logprobs: int = flag(20, "the maximum number of top logprobs at each position, or -1 for any", low=-1)
    max_queue: int = flag(4096, "the maximum number of waiting and running sequences", low=1)
    max_waiting: int | None = flag(None, "replaces --max-queue with a limit on the waiting sequences alone")
    max_request_memory_mib: float = flag(4096.0, "HTTP process memory for all open requests together", low=1)
    client_timeout: float = flag(65.0, "seconds that a client may keep a connection waiting", low=1)
    drain_timeout: float = flag(30.0, "seconds that open requests get to finish after SIGTERM")
    log_interval: float = flag(10.0, "seconds between status lines", low=0.1)
    profile_folder: str | None = flag(None, "where /start_profile writes; without it, that route is off")

    def __post_init__(self) -> None:
        if isinstance(self.api_key, str | None):  # from the environment
            object.__setattr__(self, "api_key", [] if self.api_key is None else [self.api_key])
        check_fields(self)
        if "" in self.api_key:
            raise ValueError(
                "the API key is empty; give one, or unset --api-key, NANO_NPU_API_KEY and VLLM_API_KEY"
            )
