"""Exchanges with the sites: validation of their replies, and the quorum for continuing without some."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flwr.app import Message, RecordDict

from fedproj.errors import FedprojError, format_names
from fedproj.events import logger
from fedproj.federation.message_types import PARCEL, TRAIN, UNMASK
from fedproj.federation.protocol import LOSS_TOTAL, WEIGHT_TOTAL, Reply, SumTerms, messages
from fedproj.federation.server.channel import Channel, GetArguments, NoReplyError
from fedproj.federation.server.site_registry import SiteRegistry
from fedproj.tensors import StateDict


class Federation:
    """A strategy's access to the sites. Collections of replies are in the order of the sites' names."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self.grid, self.state, self.settings = (
            channel,
            channel.grid,
            channel.state,
            channel.settings,
        )
        self.sites = SiteRegistry(channel)
        self._example_counts: dict[str, dict[int, int]] = defaultdict(dict)
        """For each action, the number of images behind each node's latest reply."""
        self.may_complete_last_exchange = False
        """Whether a site that was excluded from the last exchange may have computed a reply to it."""

    def ask(
        self,
        action: str,
        tensors: StateDict,
        sites: Sequence[str] | None = None,
        arguments: GetArguments = lambda site: {},
    ) -> dict[str, Reply]:
        """Call one of the client's actions, by default at every site."""
        outgoing = self.create_queries(tensors, self.sites.wait_for_present() if sites is None else sites)
        return self.read_replies(self.exchange_messages(action, outgoing, arguments))

    def create_queries(self, tensors: StateDict, sites: Iterable[str]) -> list[Message]:
        """Address the same `tensors` to each of `sites`."""
        content = RecordDict({"arrays": messages.encode_tensors(tensors)})
        return [Message(content, self.sites.get_node_id(site), "query") for site in sites]

    def exchange_messages(
        self,
        action: str,
        outgoing: Sequence[Message],
        arguments: GetArguments = lambda site: {},
        parcel: StateDict | None = None,
        terms: Mapping[str, SumTerms] | None = None,
    ) -> list[Message]:
        """Return all that `iter_replies` yields."""
        return [reply for _, reply in sorted(self.iter_replies(action, outgoing, arguments, parcel, terms))]

    def iter_replies(
        self,
        action: str,
        outgoing: Sequence[Message],
        arguments: GetArguments = lambda site: {},
        parcel: StateDict | None = None,
        terms: Mapping[str, SumTerms] | None = None,
    ) -> Iterator[tuple[str, Message]]:
        """Yield each valid reply as it arrives. The sites that give none are then logged and excluded.

        A `parcel` is first sent to those of the recipients that lack it.
        """
        errors = self._send_parcel(parcel, [*map(self.get_recipient, outgoing)]) if parcel else {}
        example_counts = self._example_counts[action]
        # Simulated sites queue for the cores, and finish soonest if the largest start first.
        ordered = sorted(outgoing, key=lambda each: -example_counts.get(each.metadata.dst_node_id, 0))
        for sent, reply in self._channel.send_messages(
            action,
            [each for each in ordered if self.get_recipient(each) not in errors],
            self.sites.names_by_node,
            arguments,
            terms=terms,
            in_order=any(example_counts.values()) and self.sites.simulated_site_count > 0,
        ):
            site = self.get_recipient(sent)
            if isinstance(reply, FedprojError):
                errors[site] = reply
            elif defect := _find_defect(reply, sent if action == TRAIN else None):
                errors[site] = _InvalidReplyError(defect)
            else:
                example_counts[sent.metadata.dst_node_id] = messages.get_metrics(reply)["num-examples"]
                yield site, reply
        self.may_complete_last_exchange = any(
            isinstance(each, NoReplyError | _InvalidReplyError) for each in errors.values()
        )
        if errors and action != UNMASK:  # a site's neighbours can disclose its seed
            self._exclude_sites(dict(sorted(errors.items())), action, len(outgoing))

    def exclude_offline_sites(self, action: str, sites: list[str]) -> list[str]:
        """Return those of `sites` that are connected. The others are logged and excluded from `action`."""
        connected = set(self.grid.get_node_ids())
        errors = {
            site: FedprojError("not connected")
            for site in sites
            if self.sites.get_node_id(site) not in connected
        }
        if errors:
            self._exclude_sites(errors, action, len(sites))
        return [site for site in sites if site not in errors]

    def read_replies(self, replies: Iterable[Message]) -> dict[str, Reply]:
        """Decode `replies`, by site."""
        return {self.get_sender(each): messages.read_reply(each) for each in replies}

    def get_recipient(self, message: Message) -> str:
        """Return the site that `message` is addressed to."""
        return self.sites.names_by_node[message.metadata.dst_node_id]

    def get_sender(self, reply: Message) -> str:
        """Return the site that sent `reply`."""
        return self.sites.names_by_node[reply.metadata.src_node_id]

    def get_quorum(self, site_count: int) -> int:
        """Return how many of `site_count` sites must reply."""
        return min(site_count, self.settings.min_clients or site_count // 2 + 1)

    def _send_parcel(self, parcel: StateDict, sites: list[str]) -> dict[str, FedprojError]:
        errors = {}
        if recipients := [site for site in sites if site not in self.state.parcel_sites]:
            outgoing = self.create_queries(parcel, recipients)
            for sent, reply in self._channel.send_messages(PARCEL, outgoing, self.sites.names_by_node):
                if isinstance(reply, FedprojError):
                    errors[self.get_recipient(sent)] = reply
                else:
                    self.state.add_parcel_site(self.get_recipient(sent))
        return errors

    def _exclude_sites(self, errors: dict[str, FedprojError], action: str, site_count: int) -> None:
        stage = f"round {self.state.current_round}" if action == TRAIN else action
        position, reply_count = f"task {self.state.current_task.index + 1}, {stage}", site_count - len(errors)
        if reply_count < (quorum := self.get_quorum(site_count)):
            site, error = next(iter(errors.items()))
            raise FedprojError(
                f"{position}: {reply_count} of {site_count} sites answered and {quorum} must, without "
                f"{format_names(errors)}; site {site!r}: {error.summary}",
                error.detail,
            )
        for site, error in errors.items():
            logger.warning(f"Site {site!r} is left out of {position}: {error}")
            self.state.add_failure(site, action, error.summary)


class _InvalidReplyError(FedprojError):
    """A reply has arrived, but cannot be used."""


def _find_defect(message: Message, request: Message | None) -> str | None:
    """Say why a reply is invalid. With `request`, its tensors must have the shapes of those sent."""
    reply = messages.read_reply(message)
    if not (math.isfinite(reply.loss) and all(value.isfinite().all() for value in reply.tensors.values())):
        return "its reply holds NaN or infinity"
    if reply.examples < 0:
        return "its reply has a negative image count"
    if request and reply.examples:
        expected = {name: tuple(array.shape) for name, array in messages.get_arrays(request).items()}
        actual = {name: tuple(value.shape) for name, value in reply.tensors.items()}
        for name in sorted((expected | actual).keys() - {WEIGHT_TOTAL, LOSS_TOTAL}):
            if expected.get(name) != actual.get(name):
                return f"its {name!r} has shape {actual.get(name)} instead of {expected.get(name)}"
    return None
