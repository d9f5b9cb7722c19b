"""The OpenAI-compatible server: two processes, so that HTTP work never holds the decode loop's GIL.

client --> app --> protocol --> jobs --> engine_client ==link==> engine_loop --> Engine
client <-- app <-- replies, parsers <--- engine_client <==link== engine_loop <-- Engine
           '------ the HTTP process, without torch ------'       '- the launched process -'
"""
