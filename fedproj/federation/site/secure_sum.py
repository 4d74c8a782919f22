"""A site's part in a secure sum."""

import secrets
from typing import TYPE_CHECKING

import torch
from flwr.common.secure_aggregation.crypto.shamir import create_shares
from pydantic import TypeAdapter

from fedproj.errors import FedprojError
from fedproj.federation.protocol import LOSS_TOTAL, WEIGHT_TOTAL, Reply
from fedproj.privacy import masking
from fedproj.privacy.identity import SignedKey
from fedproj.storage import read_json, write_json
from fedproj.tensors import StateDict

if TYPE_CHECKING:
    from fedproj.federation.site.site import Site

_KEY_FILE = "sum-key.json"


def create_signed_key(site: "Site") -> SignedKey:
    """Store a new private key for this run, and return the signed public key."""
    write_json(site.directory / _KEY_FILE, (private_key := masking.create_secret()).hex(), mode=0o600)
    return site.identity.sign_key(site.request.run.id, masking.derive_public_key(private_key))


class SumParticipant:
    """Checks the terms of the sum that the site's current request belongs to, and masks values under them."""

    def __init__(self, site: "Site") -> None:
        if (terms := site.request.sum_terms) is None:
            raise FedprojError(f"{site.request.action!r} is only answered within a secure sum")
        if len(terms.peers) < site.min_peers:
            raise FedprojError(
                f"it needs {site.min_peers} other sites in a secure sum, and was given {len(terms.peers)}. "
                "To take part with fewer, lower min-peers in its node config"
            )
        self._site, self._terms = site, terms
        trust_new_peers = TypeAdapter(bool).validate_python(site.node_config.get("trust-new-peers", True))
        peers = site.identity.verify_keys(site.request.run.id, terms.peers, trust_new_peers=trust_new_peers)
        private_key = bytes.fromhex(read_json(site.directory / _KEY_FILE))
        self._masker = masking.Masker(site.name, private_key, peers, terms.nonce)

    def mask_update(self, update: Reply) -> Reply:
        """Return a training reply's weighted tensors and loss under pair masks alone."""
        weight = float(update.examples if self._terms.weights_by_images else bool(update.examples))
        if (
            self._terms.has_open_attempt
        ):  # else the two totals would differ by exactly the missing site's update
            weight *= secrets.SystemRandom().uniform(0.25, 1)
        values = {name: weight * value.cpu().double() for name, value in update.tensors.items()}
        values[WEIGHT_TOTAL] = torch.tensor([weight], dtype=torch.float64)
        values[LOSS_TOTAL] = torch.tensor([update.loss * update.examples], dtype=torch.float64)
        return Reply(self._masker.mask_tensors(values, self._terms.site_count), update.examples)

    def mask_values(self, values: StateDict) -> tuple[StateDict, dict[str, str]]:
        """Return `values` under pair masks and a self mask, and the sealed shares of that mask's seed."""
        seed, peers = masking.create_secret(), self._terms.peers
        self._site.state["mask"] = {self._terms.nonce: masking.encode_secret(seed)}
        shares = create_shares(seed, masking.count_required_shares(len(peers)), len(peers)) if peers else []
        sealed = {
            peer: self._masker.seal_share(peer, share) for peer, share in zip(peers, shares, strict=True)
        }
        return self._masker.mask_tensors(values, self._terms.site_count, seed), sealed

    def disclose_seeds(self) -> Reply:
        """Return the seed of the self mask, and the shares that the neighbours sealed for this site."""
        if (seed := self._site.state["mask"].get(self._terms.nonce)) is None:
            raise FedprojError("it discloses the mask of its latest sum only")
        sealed_shares = self._site.request.arguments["sealed"]
        shares = {peer: self._masker.unseal_share(peer, sealed) for peer, sealed in sealed_shares.items()}
        return Reply(metadata={"seed": seed.numpy().tobytes().hex(), "shares": shares})
