"""The HTTP process's entry point.

Its arguments are the descriptors of the channel and the listening socket.
"""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    # Until serving starts, only the engine's process handles signals. This process exits with it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from nano_npu.server.http_process import main

    channel, listener = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    os._exit(main(channel, listener))  # an ordinary exit would wait for every worker thread and its queue
