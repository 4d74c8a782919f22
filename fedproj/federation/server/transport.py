"""The delivery of messages over Flower's grid, and the collection of their replies."""

import time
from collections.abc import Iterator, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedproj.cores import count_usable_cores

_POLL_SECONDS, _NODE_POLL_SECONDS = 0.005, 1
_BACKEND_POLL_SECONDS = 0.11
"""A simulation takes whatever messages are waiting ten times a second, in the order of its nodes."""


def deliver_messages(
    grid: Grid, outgoing: Sequence[Message], timeout: float, *, in_order: bool = False
) -> Iterator[tuple[Message, Message | None]]:
    """Yield each message with its reply as that comes, or with None after `timeout` or a disconnection.

    With `in_order`, a simulation starts on the first messages first. One for each core goes at once
    and the others one by one, until the first reply shows that a core is free. The `timeout` runs
    from the last one's sending.
    """
    connected = set(grid.get_node_ids())
    yield from ((each, None) for each in outgoing if each.metadata.dst_node_id not in connected)
    unsent = [each for each in outgoing if each.metadata.dst_node_id in connected]
    pending: dict[str, Message] = {}
    pushed_at = nodes_polled_at = time.monotonic()
    batch_size = count_usable_cores() if in_order else len(unsent)
    while unsent or (pending and time.monotonic() - pushed_at < timeout):
        if batch := unsent[:batch_size]:
            unsent, pushed_at = unsent[batch_size:], time.monotonic()
            accepted = set(grid.push_messages(batch))
            pending |= {
                each.metadata.message_id: each for each in batch if each.metadata.message_id in accepted
            }
            yield from ((each, None) for each in batch if each.metadata.message_id not in accepted)
        time.sleep(min(1, _POLL_SECONDS + (time.monotonic() - pushed_at) / 100))
        if time.monotonic() - nodes_polled_at > _NODE_POLL_SECONDS:
            connected, nodes_polled_at = set(grid.get_node_ids()), time.monotonic()
        replies = list(grid.pull_messages(list(pending))) if pending else []
        yield from ((pending.pop(reply.metadata.reply_to_message_id), reply) for reply in replies)
        # Flower sends no error reply for a node that has gone offline.
        lost = [key for key, each in pending.items() if each.metadata.dst_node_id not in connected]
        yield from ((pending.pop(key), None) for key in lost)
        batch_size = len(unsent) if replies else int(time.monotonic() - pushed_at > _BACKEND_POLL_SECONDS)
    yield from ((each, None) for each in pending.values())
