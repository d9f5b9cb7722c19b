"""The server's options. Each is, with dashes, a flag of `serve`."""

from collections.abc import Sequence
from dataclasses import dataclass

from nano_npu.config import _option, check_number


@dataclass(frozen=True)
class ServerConfig:
    host: str = _option("127.0.0.1", "the address to listen on")
    port: int = _option(8000, "0 takes any free port")
    served_model_name: Sequence[str] = _option((), "the model's names in the API; default: --model")
    api_key: str | None = _option(None, "the key that clients must send; default: $NANO_NPU_API_KEY")
    allowed_media_domains: Sequence[str] = _option((), "hosts that image URLs may be fetched from")
    max_body_mib: float = _option(32.0, "the size of a request's body")
    max_choices: int = _option(128, "prompts times n in one request")
    max_logprobs: int = _option(20, "top logprobs at each position")
    max_queue: int = _option(4096, "sequences that may be waiting or running")
    drain_timeout: float = _option(30.0, "seconds that open requests get to finish after SIGTERM")
    log_interval: float = _option(10.0, "seconds between status lines")

    def __post_init__(self) -> None:
        check_number("port", self.port, 0, 65535, whole=True)
        check_number("max_body_mib", self.max_body_mib, 0.001)
        check_number("max_choices", self.max_choices, 1, whole=True)
        check_number("max_logprobs", self.max_logprobs, 0, whole=True)
        check_number("max_queue", self.max_queue, 1, whole=True)
        check_number("drain_timeout", self.drain_timeout, 0)
        check_number("log_interval", self.log_interval, 0.1)
        if self.api_key == "":
            raise ValueError("the API key is empty; give one, or unset --api-key and NANO_NPU_API_KEY")
