"""The HTTP process. `launch` starts it, with the channel and the listening socket as arguments."""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback
    from nano_npu.server.http_process import main

    channel = socket.socket(fileno=int(sys.argv[1]))
    listener = socket.socket(fileno=int(sys.argv[2]))
    os._exit(main(channel, listener))  # an ordinary exit would wait for every worker, and all their queues
