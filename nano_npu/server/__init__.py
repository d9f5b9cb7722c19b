"""The OpenAI-compatible server. It has two processes, so that HTTP work never holds the decode loop's GIL.

client --> routes --> service --> jobs --> engine_client ==channel==> launch --> Engine
client <-- routes <-- replies <---------- engine_client <==channel== launch <-- Engine

`launch` runs in the engine's process, and starts `http_process`. The HTTP process never imports torch.
"""
