"""From a message to its reply: everything that the ClientApp does."""

import traceback
from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp.mod.utils import make_ffn
from flwr.common.constant import ErrorCode

from fedproj.data.changes import DataChangedError
from fedproj.errors import FedprojError, describe_exception
from fedproj.events import escape_text
from fedproj.federation import message_types
from fedproj.federation.client import Client
from fedproj.federation.protocol import DATA_CHANGED_CODE, WITHDRAWN_CODE, Reply, messages
from fedproj.federation.protocol.confusion import encode_dense_counts
from fedproj.federation.site.secure_sum import SumParticipant
from fedproj.federation.site.site import Site, WithdrawnError
from fedproj.plugins import load_plugin
from fedproj.privacy.noise import draw_gaussian, get_share_deviation
from fedproj.tensors import StateDict


def handle_message(message: Message, node_config: Mapping[str, Any]) -> RecordDict | Error:
    """Return the body of the reply to `message`. Any exception becomes a one-line error."""
    request, prefix, code = messages.read_request(message), "", ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    try:
        site = Site(node_config, request)
        if request.action == message_types.HANDSHAKE:
            prefix = f"site {site.name!r}: "
            return messages.encode_reply(Reply(metadata=site.prepare_run().model_dump()))
        site.check_identity()
        if request.action == message_types.UNMASK:
            return messages.encode_reply(SumParticipant(site).disclose_seeds())
        if request.action == message_types.PARCEL:
            site.state["parcel"] = messages.decode_tensors(messages.get_arrays(message))
            return messages.encode_reply(Reply())
        return _call_client(site, message)
    except FedprojError as error:
        reason = error.summary
        if isinstance(error, DataChangedError | WithdrawnError):
            code = DATA_CHANGED_CODE if isinstance(error, DataChangedError) else WITHDRAWN_CODE
        if error.detail and "data-dir" in node_config:  # file names stay at a real site
            print(escape_text(f"Error: {error}"), flush=True)
            reason += ". The site's log names the files"
        elif error.detail:
            reason += f"\n{error.detail}"
    except Exception as error:  # a bug in a client, or no memory: the traceback stays in this log
        traceback.print_exc()
        reason = describe_exception(error)
    finally:
        torch.cuda.empty_cache()  # simulated sites take turns on a GPU
    return Error(code, prefix + reason)


def _call_client(site: Site, message: Message) -> RecordDict | Error:
    request = site.request
    client_type = load_plugin("clients", request.client, Client)
    exposures = (getattr(vars(base).get(request.action), "exposure", None) for base in client_type.__mro__)
    if not (declared := {*exposures} - {None}):
        raise FedprojError(f"client {request.client!r} has no action {request.action!r}")
    # The method's own decorator and the settings decide on masking, so no request can get sums in the clear.
    is_summed = declared != {"action"}
    has_masked_scores = (
        request.action == message_types.EVALUATE
        and site.settings.secure_aggregation
        and not site.settings.epsilon
    )
    participant = SumParticipant(site) if is_summed or has_masked_scores or request.sum_terms else None

    def call_action(message: Message, context: Context) -> Message:
        client = client_type(site, messages.read_config(message))
        tensors = site.backbone.hardware.move_tensors(messages.decode_tensors(messages.get_arrays(message)))
        if site.settings.epsilon:
            result: Any = _call_private_action(client, tensors, "privately_summed" in declared)
        else:
            result = getattr(client, request.action)(tensors, **request.arguments)
        return Message(messages.encode_reply(Reply(result) if is_summed else result), reply_to=message)

    mods = [*client_type.mods] if request.action == message_types.TRAIN else []
    context = Context(
        message.metadata.run_id,
        message.metadata.dst_node_id,
        dict(site.node_config),
        RecordDict(),
        request.settings,
    )
    if (answer := make_ffn(call_action, mods)(message, context)).has_error():
        return answer.error
    if participant is None:
        return answer.content
    reply = messages.read_reply(answer)
    if request.action == message_types.TRAIN:
        return messages.encode_reply(participant.mask_update(reply))
    masked, sealed = participant.mask_values(
        encode_dense_counts(reply.tensors, request.task.class_count) if has_masked_scores else reply.tensors
    )
    return messages.encode_reply(Reply(masked, reply.examples, metadata=reply.metadata | {"sealed": sealed}))


def _call_private_action(client: Client, tensors: StateDict, is_privately_summed: bool) -> Reply | StateDict:
    """Under `epsilon`, a site answers only the requests whose releases are accounted for."""
    request, releases = client.site.request, client.site.private_releases
    if request.action == message_types.TRAIN:
        return releases.train_privately(client, tensors)
    if request.action == message_types.EVALUATE:
        return releases.evaluate_privately(client, tensors, **request.arguments)
    if not (is_privately_summed and request.sum_terms):
        raise FedprojError(f"the action {request.action!r} is not accounted for under epsilon")
    share = get_share_deviation(request.sum_terms.site_count)

    def compute_noisy_sums() -> StateDict:
        sums, deviations = getattr(client, request.action)(tensors, **request.arguments)
        return {
            name: value + share * deviations[name] * draw_gaussian(value.shape)
            for name, value in sums.items()
        }

    return releases.release_once(request.action, compute_noisy_sums)
