"""Local training with nothing added."""

from fedproj.federation.client import Client


class PlainClient(Client):
    """Cross-entropy on the task's images, for every part of the layout."""
