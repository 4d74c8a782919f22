"""The mapping of requests and replies to Flower's records.

A message has one ArrayRecord and one ConfigRecord, and a reply also has one MetricRecord, as Flower's
strategies and mods expect. The request is one more entry in the sender's ConfigRecord.
"""

import json
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedproj.errors import FedprojError
from fedproj.federation.protocol import Reply, Request
from fedproj.tensors import StateDict, move_to_device

MAX_MESSAGE_BYTES = 2_000_000_000
_KEY = "fedproj"


def encode_tensors(tensors: StateDict) -> ArrayRecord:
    """Convert tensors to a record, in the order of their names."""
    if (size := sum(value.nbytes for value in tensors.values())) > MAX_MESSAGE_BYTES:
        raise FedprojError(f"a message of {size:,} bytes exceeds the limit of {MAX_MESSAGE_BYTES:,}")
    arrays = move_to_device(tensors, "cpu")
    return ArrayRecord({name: Array(arrays[name].contiguous().numpy()) for name in sorted(arrays)})


def decode_tensors(record: ArrayRecord) -> StateDict:
    """Convert a record to tensors."""
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


def get_arrays(message: Message) -> ArrayRecord:
    """Return the ArrayRecord of a request or a reply."""
    return next(iter(message.content.array_records.values()))


def attach_request(content: RecordDict, request: Request) -> RecordDict:
    """Return a copy of `content`, which a strategy may share among messages, that holds `request`."""
    if len(content.array_records) != 1 or len(content.config_records) > 1:
        raise FedprojError("a strategy's message must hold one ArrayRecord and at most one ConfigRecord")
    name, config = next(iter(content.config_records.items()), ("config", ConfigRecord()))
    return RecordDict({**content, name: ConfigRecord({**config, _KEY: request.model_dump_json()})})


def read_request(message: Message) -> Request:
    """Return the request in `message`."""
    return Request.model_validate_json(str(_get_config(message)[_KEY]))


def read_config(message: Message) -> dict[str, Any]:
    """Return the entries that the strategy put in the ConfigRecord of `message`."""
    return {key: value for key, value in _get_config(message).items() if key != _KEY}


def encode_reply(reply: Reply) -> RecordDict:
    """Convert `reply` to the content of a message."""
    return RecordDict(
        {
            "arrays": encode_tensors(reply.tensors),
            "metrics": MetricRecord({"num-examples": reply.examples, "loss": reply.loss}),
            "config": ConfigRecord({_KEY: json.dumps(reply.metadata)}),
        }
    )


def read_reply(message: Message) -> Reply:
    """Return the reply in `message`."""
    metrics, metadata = get_metrics(message), json.loads(str(_get_config(message).get(_KEY, "{}")))
    return Reply(decode_tensors(get_arrays(message)), metrics["num-examples"], metrics["loss"], metadata)


def get_metrics(message: Message) -> Any:
    """Return the MetricRecord of a reply."""
    return message.content.metric_records["metrics"]


def count_array_bytes(message: Message) -> int:
    """Count the bytes of the tensors in `message`, as they are serialised."""
    return sum(len(array.data) for array in get_arrays(message).values()) if message.has_content() else 0


def _get_config(message: Message) -> ConfigRecord:
    return next(iter(message.content.config_records.values()), ConfigRecord())
