"""A file for each family of routes. A function becomes a route with the decorator `service.route`."""

# ruff: noqa: F401
from nano_npu.server.routes import chat, completions, info, messages, responses, sglang
