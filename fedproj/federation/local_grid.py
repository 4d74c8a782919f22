"""A Flower grid that runs the ClientApp in this process: no start-up, for tests and sweeps."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity


def set_placeholder_identity() -> None:
    """Let this process create messages, as those that Flower starts can."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


class LocalGrid(Grid):
    """Serves one node after another. `nodes` is a number of simulated sites, or their node configs."""

    def __init__(self, app: ClientApp, nodes: int | Sequence[dict[str, Any]]) -> None:
        set_placeholder_identity()
        if isinstance(nodes, int):
            nodes = [{"partition-id": i, "num-partitions": nodes} for i in range(nodes)]
        # As in Flower, a node's id says nothing about its site.
        self.nodes = {uuid.uuid4().int >> 70: config for config in nodes}
        self._app, self._replies = app, dict[str, Message]()

    def deliver_message(self, message: Message) -> Message | None:
        """Return a node's reply. Both messages pass through Flower's serialisation."""
        node = message.metadata.dst_node_id
        context = Context(1, node, self.nodes[node], RecordDict(), {})
        reply = self._app(message_from_proto(message_to_proto(message)), context)
        return message_from_proto(message_to_proto(reply))

    def get_node_ids(self) -> list[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        identifiers = []
        for message in messages:
            identifiers.append(identifier := uuid.uuid4().hex)
            message.metadata.__dict__["_message_id"] = identifier
            if reply := self.deliver_message(message):
                self._replies[identifier] = reply
        return identifiers

    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> list[Message]:
        requested = message_ids if reply_to_message_ids is None else reply_to_message_ids
        identifiers = list(self._replies if requested is None else requested)
        return [self._replies.pop(each) for each in identifiers if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    # The rest of Flower's interface concerns a SuperLink, and there is none.
    set_run = run = create_message = None  # type: ignore[assignment]
