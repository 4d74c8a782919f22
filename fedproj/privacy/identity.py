"""A site's long-term identity, with which it signs each run's key, and the identities that it has pinned."""

import json
from pathlib import Path
from typing import TypedDict

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedproj.errors import FedprojError
from fedproj.privacy.masking import create_secret
from fedproj.privacy.noise import derive_key
from fedproj.storage import read_json, write_json

SECRET_FILE, IDENTITY_FILE, PEERS_FILE = "secret.json", "identity.json", "peers.json"


class SignedKey(TypedDict):
    """An X25519 public key for one run, the Ed25519 identity of its site, and that identity's signature."""

    public_key: str
    identity: str
    signature: str


class SiteIdentity:
    """The secret of the site `name`, which is created in `directory` when it is first needed."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory, self._name = directory, name
        if is_new := not (file := directory / SECRET_FILE).exists():
            write_json(file, create_secret().hex(), mode=0o600)
        self.secret = bytes.fromhex(read_json(file))
        self._signing_key = Ed25519PrivateKey.from_private_bytes(derive_key(self.secret, "signing"))
        self._identity = self._signing_key.public_key().public_bytes_raw().hex()
        if is_new:
            write_json(directory / IDENTITY_FILE, {name: self._identity})

    def sign_key(self, run_id: str, public_key: str) -> SignedKey:
        """Vouch for `public_key` as this site's key in the run `run_id`."""
        signature = self._signing_key.sign(_format_statement(run_id, self._name, public_key))
        return {"public_key": public_key, "identity": self._identity, "signature": signature.hex()}

    def verify_keys(
        self, run_id: str, keys: dict[str, SignedKey], *, trust_new_peers: bool
    ) -> dict[str, str]:
        """Return each peer's public key, if its pinned identity has signed it. New identities are pinned."""
        file = self._directory / PEERS_FILE
        pinned = read_json(file) if file.exists() else {}
        for peer, key in keys.items():
            if peer == self._name or key["identity"] == self._identity:
                raise FedprojError(
                    f"peer {peer!r} has its own name or identity: give each site its own state-dir"
                )
            if peer not in pinned and not trust_new_peers:
                raise FedprojError(
                    f"peer {peer!r} is not in its {PEERS_FILE}, and it has trust-new-peers=false"
                )
            if pinned.get(peer, key["identity"]) != key["identity"]:
                raise FedprojError(
                    f"peer {peer!r} has another identity than in its {PEERS_FILE}. If that site confirms "
                    "that it has lost its state, remove the entry"
                )
            try:
                Ed25519PublicKey.from_public_bytes(bytes.fromhex(key["identity"])).verify(
                    bytes.fromhex(key["signature"]), _format_statement(run_id, peer, key["public_key"])
                )
            except (InvalidSignature, ValueError):
                raise FedprojError(
                    f"the key of peer {peer!r} is not signed by that site for this run"
                ) from None
        if keys.keys() - pinned.keys():
            write_json(file, pinned | {peer: key["identity"] for peer, key in keys.items()})
        return {peer: key["public_key"] for peer, key in keys.items()}


def _format_statement(run_id: str, site: str, public_key: str) -> bytes:
    return json.dumps(["fedproj secure-sum key", run_id, site, public_key]).encode()
