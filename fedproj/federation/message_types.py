"""The Flower message types of the protocol. Importing this is fast."""

TRAIN, EVALUATE = "train", "evaluate"
HANDSHAKE, PARCEL, UNMASK = "handshake", "parcel", "unmask"
QUERY_NAMES = (HANDSHAKE, PARCEL, UNMASK, "action")
"""`query.action` carries every action of a client other than training and evaluation."""


def get_message_type(action: str) -> str:
    """Return the type of the messages that request `action`."""
    if action in (TRAIN, EVALUATE):
        return action
    return f"query.{action if action in QUERY_NAMES else 'action'}"
