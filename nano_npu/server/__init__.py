"""The OpenAI-compatible server: two processes, so that HTTP work never holds the decode loop's GIL.

client --> routes --> service --> jobs --> engine_client ==channel==> engine_loop --> Engine
client <-- routes <-- replies <-- generation <-- engine_client <==channel== engine_loop <-- Engine

`launch` starts both. The HTTP process, left of the channel, never imports torch.
"""
