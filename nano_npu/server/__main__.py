"""The HTTP process. `engine_loop` starts it, with the link and the listening socket as arguments."""

import signal
import socket
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback
    from nano_npu.server.http_process import main

    sys.exit(main(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])))
