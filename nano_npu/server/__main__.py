"""The HTTP process. `launch` starts it, with the channel and the listening socket as arguments."""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    # A signal to the whole process group reaches the engine's process too, which then tells this one to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from nano_npu.server.http_process import main

    channel, listener = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    os._exit(main(channel, listener))  # an ordinary exit would wait for every worker thread and its queue
