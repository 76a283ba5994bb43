"""A Waitress server on loopback, in daemon threads, which another thread can close."""

import logging
import socket
import threading
from typing import Any

from waitress import create_server, wasyncore

from ..errors import ResourceError

_HOST = "127.0.0.1"


class HTTPServer:
    """Serves the WSGI `application` on `port`, or on a free port if that is 0."""

    def __init__(self, application: Any, port: int) -> None:
        try:
            listener = socket.create_server((_HOST, port))
        except OSError as error:
            raise ResourceError(
                f"Cannot listen on port {port}: {error.strerror}. Pass another port, or 0 for any free one."
            ) from None
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request waits for a thread
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/"
        self.is_running = True
        self._dispatchers: dict[int, Any] = {}  # by file descriptor
        self._server = create_server(
            application, self._dispatchers, sockets=[listener], asyncore_use_poll=True, max_request_body_size=1024
        )
        self._thread = threading.Thread(target=self._serve_requests, name="explorer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Close the port and all connections, and stop the threads."""
        self.is_running = False
        self._server.pull_trigger()
        self._thread.join()

    def _serve_requests(self) -> None:
        while self.is_running:
            wasyncore.loop(use_poll=True, map=self._dispatchers, count=1)
        self._server.task_dispatcher.set_thread_count(0)
        self._server.close()
        for connection in list(self._dispatchers.values()):
            connection.handle_close()
