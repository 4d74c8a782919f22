"""The process behind `worker_proxy`. It holds only what it could load again, so it may exit at any time.

It exits at the end of the run, after its idle timeout, when the node has exited, and when the ClientApp
that waits for its reply is stopped.
"""

import contextlib
import json
import os
import select
import shutil
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from flwr.app import Error
from flwr.common.serde import error_to_proto, message_from_proto, recorddict_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage

from fedproj.federation.local_grid import set_placeholder_identity
from fedproj.federation.message_types import UNMASK
from fedproj.federation.protocol.messages import read_request
from fedproj.federation.site.handlers import handle_message


class PersistentWorker:
    """Handles one message on each connection."""

    def __init__(
        self, descriptor: int, node_pid: int, idle_timeout: float, node_config: dict[str, Any]
    ) -> None:
        self._listener, self._node = socket.socket(fileno=descriptor), psutil.Process(node_pid)
        self._idle_timeout, self._node_config = idle_timeout, node_config

    def serve_connections(self) -> None:
        """Handle connections until there is a reason to exit."""
        with contextlib.suppress(OSError, EOFError):
            while self._wait_for_connection():
                with Connection(self._listener.accept()[0].detach()) as connection:
                    if self._handle_connection(connection):
                        break
        self._exit_process()

    def _wait_for_connection(self) -> bool:
        deadline = time.monotonic() + self._idle_timeout
        while not select.select([self._listener], [], [], 1)[0]:
            if time.monotonic() > deadline or not self._node.is_running():
                return False
        return True

    def _handle_connection(self, connection: Connection) -> bool:
        """Return whether the message was the run's last."""
        connection.send_bytes(b"")
        message = message_from_proto(ProtoMessage.FromString(connection.recv_bytes()))
        done = threading.Event()
        watchdog = threading.Thread(target=self._exit_on_disconnect, args=(connection, done), daemon=True)
        watchdog.start()
        body = handle_message(message, self._node_config)
        done.set()
        watchdog.join()
        if isinstance(body, Error):
            reply = ProtoMessage(error=error_to_proto(body))
        else:
            reply = ProtoMessage(content=recorddict_to_proto(body))
        connection.send_bytes(reply.SerializeToString())
        request = read_request(message)
        return request.is_last and (request.action == UNMASK or request.sum_terms is None)

    def _exit_on_disconnect(self, connection: Connection, done: threading.Event) -> None:
        while not done.wait(0.1):
            if connection.poll():  # nothing more is ever sent, so the other end has closed
                self._exit_process()

    def _exit_process(self) -> None:
        shutil.rmtree(Path(self._listener.getsockname()).parent, ignore_errors=True)
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    set_placeholder_identity()  # the proxy gives the reply its true metadata
    PersistentWorker(*json.loads(sys.argv[1])).serve_connections()
