"""The HTTP process. `launch` starts it, with the channel and the listening socket as arguments."""

import signal
import socket
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback
    from nano_npu.server.http_process import main

    channel = socket.socket(fileno=int(sys.argv[1]))
    listener = socket.socket(fileno=int(sys.argv[2]))
    sys.exit(main(channel, listener))
