"""The sending of one exchange's messages, each with the request that a site needs to act on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedproj.errors import FedprojError
from fedproj.federation import message_types
from fedproj.federation.protocol import DATA_CHANGED_CODE, WITHDRAWN_CODE, Request, SumTerms, messages
from fedproj.federation.server.run_state import RunState
from fedproj.federation.server.transport import deliver_messages
from fedproj.model.layout import Layout
from fedproj.plugins import compute_code_fingerprint
from fedproj.settings import Settings

type GetArguments = Callable[[str], dict[str, Any]]


class Channel:
    """Sends plain Flower messages to nodes, without regard to sites or quorums."""

    def __init__(
        self, grid: Grid, state: RunState, settings: Settings, client: str, layout: Layout, session_id: str
    ) -> None:
        self.grid, self.state, self.settings = grid, state, settings
        self.code_fingerprint = compute_code_fingerprint()
        self._client, self._layout, self._session_id = client, layout, session_id
        self._is_final_evaluation = False

    def send_messages(
        self,
        action: str,
        outgoing: Sequence[Message],
        site_names: Mapping[int, str],
        get_arguments: GetArguments = lambda site: {},
        *,
        terms: Mapping[str, SumTerms] | None = None,
        in_order: bool = False,
    ) -> Iterator[tuple[Message, Message | FedprojError]]:
        """Yield each message with its reply as that arrives, or with the reason why there is none."""
        self.state.begin_exchange()
        if action != message_types.UNMASK:
            self._is_final_evaluation = action == message_types.EVALUATE and not self.state.later_task_count
        addressed = []
        for message in outgoing:
            site = site_names.get(node_id := message.metadata.dst_node_id, "")
            content = messages.attach_request(
                message.content,
                self._create_request(action, site, get_arguments(site), (terms or {}).get(site)),
            )
            addressed.append(
                Message(content, node_id, message_types.get_message_type(action), ttl=self.settings.timeout)
            )
        for sent, reply in deliver_messages(self.grid, addressed, self.settings.timeout, in_order=in_order):
            self.state.add_traffic(
                messages.count_array_bytes(sent), messages.count_array_bytes(reply) if reply else 0
            )
            if reply is None:
                yield (
                    sent,
                    NoReplyError(
                        f"not connected, or no reply within timeout={self.settings.timeout:g} seconds"
                    ),
                )
            elif reply.has_error():
                yield sent, _parse_error_reply(reply, site_names.get(sent.metadata.dst_node_id))
            else:
                yield sent, reply

    def _create_request(
        self, action: str, site: str, arguments: dict[str, Any], terms: SumTerms | None
    ) -> Request:
        state = self.state
        return Request(
            action=action,
            site=site,
            client=self._client,
            settings=self.settings.to_table(),
            layout=self._layout,
            run=state.run,
            preprocessing=state.preprocessing,
            code_fingerprint=self.code_fingerprint,
            backbone_fingerprint=state.backbone_fingerprint,
            session_id=self._session_id,
            step=state.step,
            checkpoint_step=state.checkpoint_step,
            task=state.current_task,
            round=state.current_round,
            has_parcel=action == message_types.TRAIN and site in state.parcel_sites,
            is_last=self._is_final_evaluation,
            excluded_classes=state.excluded_classes or [],
            sum_terms=terms,
            arguments=arguments,
        )


class NoReplyError(FedprojError):
    """A node is offline or has exceeded `timeout`."""


class WithdrawnSiteError(FedprojError):
    """The node is that of a site in `withdraw`. The summary is its name."""


def _parse_error_reply(reply: Message, site: str | None) -> FedprojError:
    """Return the error in `reply`, or raise it if it stops the run. Only simulated sites send a detail."""
    summary, _, detail = (reply.error.reason or "no reason given").strip().partition("\n")
    if reply.error.code == DATA_CHANGED_CODE:
        raise FedprojError(f"site {site!r}: {summary}" if site else summary, detail)
    return (WithdrawnSiteError if reply.error.code == WITHDRAWN_CODE else FedprojError)(summary, detail)
