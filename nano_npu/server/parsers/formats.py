"""The table of call formats. A new one is a class in this folder, and an entry here."""

from nano_npu.server.parsers.calls import CallFormat
from nano_npu.server.parsers.deepseek_calls import DeepSeekV3, DeepSeekV31, DeepSeekV32
from nano_npu.server.parsers.glm_calls import Glm
from nano_npu.server.parsers.json_calls import BARE, Hermes
from nano_npu.server.parsers.qwen_calls import QwenXml

# The first that fits a template is taken: Qwen's XML and GLM's hold Hermes's sign too.
FORMATS: dict[str, CallFormat] = {
    "qwen3_xml": QwenXml(),
    "glm45": Glm(),
    "hermes": Hermes(),
    "deepseek_v32": DeepSeekV32(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "llama3_json": BARE,
}


def detect_call_format(template: str) -> CallFormat | None:
    for call_format in FORMATS.values():
        if all(sign in template for sign in call_format.signs):
            return call_format
    return None
