"""The sites of a run: the handshake with each new node, and the wait for those that are offline."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from flwr.app import ArrayRecord, Message, RecordDict

from fedproj.data.class_files import read_class_list
from fedproj.errors import FedprojError, format_names
from fedproj.events import format_duration, logger
from fedproj.federation.message_types import HANDSHAKE
from fedproj.federation.protocol import BACKBONE_MISMATCH, CODE_MISMATCH, ClientInfo, messages
from fedproj.federation.server.channel import Channel, NoReplyError, WithdrawnSiteError
from fedproj.federation.server.preprocessing import negotiate_preprocessing

_POLL_SECONDS = 0.1


class SiteRegistry(Mapping[str, ClientInfo]):
    """The handshake reply of each site, by name."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._state, self._settings = channel, channel.state, channel.settings
        self._sites: dict[str, ClientInfo] = {}
        self._node_ids: dict[str, int] = {}
        self.names_by_node: dict[int, str] = {}
        """Every node that was sent a handshake, with an empty name if it was not accepted."""
        self._refusal_tasks: dict[int, int] = {}
        """The task during which a node was refused. It gets another handshake in the next."""
        self._abandoned_sites: set[str] = set()
        self._withdrawn_sites: set[str] = set()
        self._is_connected = False

    def __getitem__(self, name: str) -> ClientInfo:
        return self._sites[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._sites))

    def __len__(self) -> int:
        return len(self._sites)

    @property
    def simulated_site_count(self) -> int:
        """The size of the simulation, or 0 in a deployment."""
        return max((site.simulated_site_count for site in self._sites.values()), default=0)

    @property
    def min_cohort_size(self) -> int:
        """The fewest sites in a secure sum: two, or more if a site demands it, or all if there are fewer."""
        return min(
            len(self._state.results.sites), 1 + max(1, *(site.min_peers for site in self._sites.values()))
        )

    def get_node_id(self, name: str) -> int:
        """Return the id of the latest node of the site `name`."""
        return self._node_ids[name]

    def connect_sites(self, min_count: int = 1) -> None:
        """Wait for the sites and complete their handshakes. At the start, any site's error stops the run."""
        settings, withdrawn = self._settings, self._settings.list_withdrawn_sites()
        initial_count = len(self._state.results.sites)
        deadline = time.monotonic() + settings.connect_timeout
        while True:
            if errors := self._register_new_nodes():
                raise errors[0]
            simulated_count = self.simulated_site_count
            expected_count = settings.clients or simulated_count or initial_count or min_count
            if simulated_count and initial_count not in (0, simulated_count - len(withdrawn)):
                raise FedprojError(
                    f"the run began with clients={initial_count + len(withdrawn)}, and its partition "
                    "depends on that"
                )
            if simulated_count not in (0, expected_count):
                raise FedprojError(
                    f"clients={expected_count}, but Flower started {simulated_count}: "
                    f"add --federation-config num-supernodes={expected_count}"
                )
            if len(self) + (len(self._withdrawn_sites) if simulated_count else 0) >= expected_count:
                if simulated_count and (unknown := {*withdrawn} - self._withdrawn_sites):
                    raise FedprojError(
                        f"withdraw: the simulation has no site {format_names(sorted(unknown))}"
                    )
                self._is_connected = True
                return
            if time.monotonic() > deadline:
                raise FedprojError(
                    f"only {len(self)} of {expected_count} sites connected within "
                    f"connect-timeout={settings.connect_timeout:g} seconds"
                )
            time.sleep(_POLL_SECONDS)

    def wait_for_present(self) -> list[str]:
        """Return the names of all sites, after the handshake with any that has joined or restarted.

        A site that has gone offline is awaited once, so that a restart costs it as few rounds as possible.
        """
        timeout, announced = self._settings.connect_timeout, set[str]()
        deadline = time.monotonic() + timeout
        while True:
            for error in self._register_new_nodes():
                logger.warning(f"A node is ignored: {error}")
            connected = set(self._channel.grid.get_node_ids())
            offline = {site for site, node_id in self._node_ids.items() if node_id not in connected}
            if offline <= self._abandoned_sites or time.monotonic() > deadline:
                self._abandoned_sites = offline
                return list(self)
            if names := offline - self._abandoned_sites - announced:
                logger.info(f"Waiting up to {format_duration(timeout)} for {format_names(sorted(names))}")
                announced |= names
            time.sleep(_POLL_SECONDS)

    def _register_new_nodes(self) -> list[FedprojError]:
        """Return the error of each new node that cannot take part."""
        task = self._state.current_task.index
        settled = {
            node_id for node_id in self.names_by_node if self._refusal_tasks.get(node_id, task) == task
        }
        if not (new_ids := set(self._channel.grid.get_node_ids()) - settled):
            return []
        arguments = {
            "ancestors": [each.model_dump(mode="json") for each in self._state.list_ancestors()],
            "known_sites": list(self._state.results.sites),
            "public_classes": self._read_public_classes(),
        }
        outgoing = [
            Message(RecordDict({"arrays": ArrayRecord()}), node_id, "query") for node_id in sorted(new_ids)
        ]
        errors = []
        for sent, reply in self._channel.send_messages(HANDSHAKE, outgoing, {}, lambda site: arguments):
            self.names_by_node[node_id := sent.metadata.dst_node_id] = ""
            self._refusal_tasks.pop(node_id, None)
            try:
                if isinstance(reply, FedprojError):
                    raise reply
                self._add_site(
                    node_id, ClientInfo.model_validate(messages.read_reply(reply).metadata), new_ids
                )
            except WithdrawnSiteError as error:
                self._withdrawn_sites.add(error.summary)
            except FedprojError as error:
                errors.append(error)
                if not isinstance(error, NoReplyError | _DuplicateNameError):
                    self._refusal_tasks[node_id] = task  # it may be corrected and restarted with the same id
        return sorted(errors, key=str)

    def _read_public_classes(self) -> list[str] | None:
        settings = self._settings
        return (
            read_class_list(Path(settings.class_order), [])
            if settings.epsilon and settings.has_class_file
            else None
        )

    def _add_site(self, node_id: int, site: ClientInfo, new_ids: set[int]) -> None:
        if self._node_ids.get(site.name) in new_ids:
            raise _DuplicateNameError(
                f"site {site.name!r} is the name of two nodes: give each its own name in its node config"
            )
        if site.code_fingerprint != self._channel.code_fingerprint:
            raise FedprojError(f"site {site.name!r} {CODE_MISMATCH}")
        if site.backbone_fingerprint != self._state.backbone_fingerprint:
            raise FedprojError(f"site {site.name!r} {BACKBONE_MISMATCH}")
        if self._is_connected:
            self._state.set_preprocessing(
                negotiate_preprocessing(self._settings, [site], self._state.preprocessing)
            )
        self._sites[site.name], self._node_ids[site.name], self.names_by_node[node_id] = (
            site,
            node_id,
            site.name,
        )
        self._state.add_site(site)


class _DuplicateNameError(FedprojError):
    """A second handshake would let the node displace the other one of its name."""
