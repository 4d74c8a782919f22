"""The handlers of the ClientApp. At a real site they forward each message to a persistent worker.

Flower starts a new ClientApp process for every message. Importing torch, loading the backbone and
decoding the images would each time take longer than most rounds, so this module imports none of that.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client, Connection
from pathlib import Path

from flwr.app import ConfigRecord, Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.common.serde import error_from_proto, message_to_proto, recorddict_from_proto
from flwr.proto.message_pb2 import Message as ProtoMessage

from fedproj.federation.message_types import QUERY_NAMES
from fedproj.imports import accelerate_imports

DEFAULT_IDLE_TIMEOUT = 600
_STATE_KEY = "fedproj.worker"


def register_handlers(app: ClientApp) -> None:
    """Make `app` handle every type of message that the server sends."""
    for register in (app.train(), app.evaluate(), *map(app.query, QUERY_NAMES)):
        register(dispatch_message)


def dispatch_message(message: Message, context: Context) -> Message:
    """Handle `message` in this process or in the persistent worker, whichever is faster."""
    idle_timeout = float(context.node_config.get("keep-warm", DEFAULT_IDLE_TIMEOUT))
    # A simulation's processes are persistent, and one that has imported torch has little left to load.
    if "data-dir" not in context.node_config or not idle_timeout or "torch" in sys.modules:
        with accelerate_imports():
            from fedproj.federation.site.handlers import handle_message

        return Message(handle_message(message, context.node_config), reply_to=message)
    try:
        with _connect_or_start_worker(context, idle_timeout) as connection:
            connection.send_bytes(message_to_proto(message).SerializeToString())
            reply = ProtoMessage.FromString(connection.recv_bytes())
    except (OSError, EOFError):
        reason = "its process ended without a reply, perhaps for lack of memory; see the node's log"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
    if reply.HasField("error"):
        return Message(error_from_proto(reply.error), reply_to=message)
    return Message(recorddict_from_proto(reply.content), reply_to=message)


def _connect_or_start_worker(context: Context, idle_timeout: float) -> Connection:
    """Flower keeps `context.state`, and with it the worker's address, at the node for one run."""
    with contextlib.suppress(KeyError, OSError, EOFError):
        return _connect_to_worker(str(context.state.config_records[_STATE_KEY]["address"]))
    # Only this user can enter the directory. A socket needs a short path, which TMPDIR may not be.
    address = str(Path(tempfile.mkdtemp(prefix="fp", dir="/tmp"), "socket"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        arguments = [listener.fileno(), os.getppid(), idle_timeout, dict(context.node_config)]
        subprocess.Popen(
            [sys.executable, "-P", "-m", "fedproj.runtime.persistent_worker", json.dumps(arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    context.state[_STATE_KEY] = ConfigRecord({"address": address})
    return _connect_to_worker(address)


def _connect_to_worker(address: str) -> Connection:
    if Path(address).parent.lstat().st_uid != os.getuid():  # another user has reused the directory's name
        raise PermissionError(address)
    connection = Client(address)
    connection.recv_bytes()  # after this acknowledgement, the worker replies before it exits
    return connection
