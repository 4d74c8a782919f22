"""Sums over the sites of which the server learns only the total."""

import collections
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from flwr.app import Message
from flwr.common.secure_aggregation.crypto.shamir import combine_shares

from fedproj.errors import FedprojError, format_names
from fedproj.federation.message_types import TRAIN, UNMASK
from fedproj.federation.protocol import LOSS_TOTAL, WEIGHT_TOTAL, Reply, SumTerms
from fedproj.federation.protocol.messages import read_reply
from fedproj.federation.server.federation import Federation
from fedproj.privacy import masking
from fedproj.tensors import StateDict


class _DropoutError(FedprojError):
    """Sites left before any self mask was disclosed, so the others may try again."""

    def __init__(self, sites: set[str]) -> None:
        super().__init__(f"{format_names(sorted(sites))} left a sum that needs every site")
        self.sites = sites


class Cohort:
    """The sites that a group of sums is over. They are the same for every sum of the group."""

    def __init__(self, federation: Federation, sites: list[str]) -> None:
        self._federation, self.sites = federation, sites

    @classmethod
    def run_with_retries[Result](
        cls, federation: Federation, procedure: Callable[["Cohort"], Result]
    ) -> Result:
        """Run a `procedure` that takes sums, from its start again if sites drop out. Each gets two attempts.

        A sum that the procedure has finished may then be taken without a site, and the difference is that
        site's own. So the procedure must ask for what is sensitive in its last sum.
        """
        state, failures = federation.state, collections.Counter[str]()
        sites, first_failure, first_step = (
            federation.sites.wait_for_present(),
            len(state.results.missing),
            state.step,
        )
        site_count, sites = len(sites), federation.exclude_offline_sites("sum", sites)
        while True:
            _check_cohort_size(federation, sites, site_count)
            try:
                result = procedure(cls(federation, sites))
            except _DropoutError as dropout:
                failures.update(dropout.sites)
                sites = [site for site in sites if failures[site] < 2]
                federation.sites.wait_for_present()
                state.rewind_exchanges(first_step)
                continue
            state.forget_retried_failures(first_failure, sites)
            return result

    @classmethod
    def require_all_sites(cls, federation: Federation) -> Self:
        """Return the cohort of all the run's sites. A sum over it fails if any of them drops out."""
        sites = federation.sites.wait_for_present()
        if absent := federation.state.results.sites.keys() - sites:
            raise _DropoutError(absent)
        return cls(federation, sites)

    def compute_sum(self, action: str, tensors: StateDict, **arguments: Any) -> StateDict:
        """Call a `@summed` method of the client at each site, and return the float64 total."""
        return self.sum_replies(action, self._federation.create_queries(tensors, self.sites), arguments)[0]

    def sum_replies(
        self, action: str, outgoing: Sequence[Message], arguments: dict[str, Any]
    ) -> tuple[StateDict, dict[str, Reply]]:
        """Return the total of the replies' tensors, in two exchanges, and the replies without tensors."""
        federation, terms = self._federation, _draw_terms(self._federation, self.sites)
        total, replies = _add_replies(
            federation.iter_replies(action, outgoing, lambda site: arguments, terms=terms)
        )
        if dropouts := {*self.sites} - replies.keys():
            raise _DropoutError(dropouts)

        def get_sealed_shares(site: str) -> dict[str, Any]:
            return {"sealed": {peer: replies[peer].metadata["sealed"][site] for peer in terms[site].peers}}

        queries = federation.create_queries({}, self.sites)
        disclosed = federation.read_replies(
            federation.exchange_messages(UNMASK, queries, get_sealed_shares, terms=terms)
        )
        for site in self.sites:
            masking.add_mask(total, _recover_seed(site, [*terms[site].peers], disclosed), -1)
        return masking.decode_fixed_point(total), replies


def average_updates(
    federation: Federation, outgoing: Sequence[Message], parcel: StateDict, *, weights_by_images: bool
) -> tuple[Reply, dict[str, int]]:
    """Return the mean of the sites' training replies, from one exchange, and each site's image count.

    Pair masks cancel only if every site replies. Otherwise the others train again, under new masks.
    """
    by_site = {federation.get_recipient(each): each for each in outgoing}
    sites, has_open_attempt = federation.exclude_offline_sites(TRAIN, [*by_site]), False
    while True:
        _check_cohort_size(federation, sites, len(by_site))
        terms = _draw_terms(
            federation, sites, weights_by_images=weights_by_images, has_open_attempt=has_open_attempt
        )
        total, replies = _add_replies(
            federation.iter_replies(TRAIN, [by_site[site] for site in sites], parcel=parcel, terms=terms)
        )
        if len(replies) == len(sites):
            break
        has_open_attempt |= federation.may_complete_last_exchange
        sites = [site for site in sites if site in replies]
        federation.state.rewind_exchanges(federation.state.step - 1)
    total, counts = (
        masking.decode_fixed_point(total),
        {site: reply.examples for site, reply in replies.items()},
    )
    weight, loss = float(total.pop(WEIGHT_TOTAL)), float(total.pop(LOSS_TOTAL))
    if not (image_count := sum(counts.values())):
        return Reply(), counts
    if not 0 < weight <= image_count + 1:
        raise FedprojError(
            "the masks of the updates do not cancel. A mod that changes replies must be in Client.mods"
        )
    return Reply(
        {name: (value / weight).float() for name, value in total.items()}, image_count, loss / image_count
    ), counts


def _check_cohort_size(federation: Federation, sites: list[str], asked_count: int) -> None:
    if len(sites) < (minimum := max(federation.get_quorum(asked_count), federation.sites.min_cohort_size)):
        raise FedprojError(
            f"a secure sum needs {minimum} sites, and only {format_names(sites) or 'none'} can take part"
        )


def _draw_terms(federation: Federation, sites: list[str], **options: bool) -> dict[str, SumTerms]:
    """Draw a nonce, and a random ring on which each site finds its neighbours."""
    nonce, ring = secrets.token_hex(16), secrets.SystemRandom().sample(sites, len(sites))
    return {
        site: SumTerms(
            nonce=nonce,
            site_count=len(sites),
            cohort_digest=masking.digest_cohort(sites),
            peers={peer: federation.sites[peer].signed_key for peer in masking.list_neighbours(ring, site)},
            **options,
        )
        for site in sites
    }


def _add_replies(messages: Iterable[tuple[str, Message]]) -> tuple[StateDict, dict[str, Reply]]:
    """Integers add alike in any order, so the server holds one total and not every site's tensors."""
    total: StateDict = {}
    replies = {}
    for site, message in messages:
        reply = read_reply(message)
        if total and {k: v.shape for k, v in reply.tensors.items()} != {k: v.shape for k, v in total.items()}:
            raise FedprojError(f"the sums of site {site!r} have other shapes than the rest")
        for name, value in total.items():
            value.numpy()[...] += reply.tensors[name].numpy()  # NumPy's integers wrap around
        total, replies[site] = total or reply.tensors, Reply({}, reply.examples, metadata=reply.metadata)
    return total, replies


def _recover_seed(site: str, peers: list[str], disclosed: dict[str, Reply]) -> bytes:
    """Take a self mask's seed from its site or, if that has gone, from its neighbours.

    The sum must not be repeated without the site: its late reply would complete this total, and the
    difference between the two totals would be its own sums.
    """
    if site in disclosed:
        return bytes.fromhex(disclosed[site].metadata["seed"])
    shares = [bytes.fromhex(disclosed[peer].metadata["shares"][site]) for peer in peers if peer in disclosed]
    if len(shares) < masking.count_required_shares(len(peers)):
        raise FedprojError(f"site {site!r} and too many others left in the middle of a secure sum")
    return combine_shares(shares)
