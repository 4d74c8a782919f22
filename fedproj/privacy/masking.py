"""The arithmetic of a secure sum: fixed-point numbers under two kinds of mask.

A site adds a *pair mask* for each of its neighbours, who subtracts it, so these cancel only in the
total. In a sum of two exchanges it also adds a *self mask*, whose seed is disclosed only once every
site's vector has come. So a vector that arrives late, or in an abandoned sum, stays hidden.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedproj.errors import FedprojError
from fedproj.tensors import StateDict

SCALE = 2.0**24
NEIGHBOURS_EACH_SIDE = 8
_KEY_BYTES, _NONCE_BYTES = 32, 12


def create_secret() -> bytes:
    """Draw a private key or a seed from the operating system."""
    return os.urandom(_KEY_BYTES)


def derive_public_key(private_key: bytes) -> str:
    """Return the X25519 public key, in hexadecimal."""
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw().hex()


def list_neighbours(cohort: Sequence[str], site: str) -> list[str]:
    """Return the sites nearest to one on a ring: all the others, in a cohort of up to 17."""
    index, offsets = cohort.index(site), range(-NEIGHBOURS_EACH_SIDE, NEIGHBOURS_EACH_SIDE + 1)
    return sorted({cohort[(index + step) % len(cohort)] for step in offsets} - {site})


def digest_cohort(sites: Sequence[str]) -> str:
    """Identify a set of sites."""
    return hashlib.sha256(json.dumps(sorted(sites)).encode()).hexdigest()


def count_required_shares(neighbour_count: int) -> int:
    """A majority of a site's neighbours can restore its self mask."""
    return neighbour_count // 2 + 1


def encode_fixed_point(tensors: StateDict, site_count: int) -> StateDict:
    """Round to 64-bit integers. A value that could overflow the total is an error."""
    limit = 2.0**62 / SCALE / site_count
    for name, value in tensors.items():
        if not bool((value.cpu().double().abs() < limit).all()):
            raise FedprojError(
                f"the sum {name!r} is not a number or is beyond the limit of {limit:.3g}; in training, a "
                "lower lr may help"
            )
    return {name: (value.cpu().double() * SCALE).round().long() for name, value in tensors.items()}


def decode_fixed_point(tensors: StateDict) -> StateDict:
    """Return the float64 values."""
    return {name: value.double() / SCALE for name, value in tensors.items()}


def add_mask(tensors: StateDict, seed: bytes, sign: int) -> None:
    """Add or subtract an AES-256 key stream in place, modulo 2^64."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    for name in sorted(tensors):
        values = tensors[name].numpy()
        mask = np.frombuffer(stream.update(bytes(values.nbytes)), "<i8").reshape(values.shape)
        (np.add if sign > 0 else np.subtract)(values, mask, out=values)


class Masker:
    """One site's side of one sum. `peers` maps its neighbours to their public keys."""

    def __init__(self, site: str, private_key: bytes, peers: Mapping[str, str], nonce: str) -> None:
        key = X25519PrivateKey.from_private_bytes(private_key)
        self._site, self._nonce = site, nonce
        self._secrets = {
            peer: key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
            for peer, public in peers.items()
        }

    def mask_tensors(self, tensors: StateDict, site_count: int, seed: bytes | None = None) -> StateDict:
        """Hide tensors under the pair masks, and under the self mask of `seed` if there is one."""
        masked = encode_fixed_point(tensors, site_count)
        if seed:
            add_mask(masked, seed, +1)
        for peer in self._secrets:
            add_mask(masked, self._derive_key(peer, "mask"), +1 if self._site < peer else -1)
        return masked

    def seal_share(self, peer: str, share: bytes) -> str:
        """Encrypt `share` for the neighbour `peer`."""
        nonce = os.urandom(_NONCE_BYTES)
        return (nonce + AESGCM(self._derive_key(peer, "share")).encrypt(nonce, share, None)).hex()

    def unseal_share(self, peer: str, sealed: str) -> str:
        """Open the share that a neighbour sealed for this site."""
        nonce, body = (data := bytes.fromhex(sealed))[:_NONCE_BYTES], data[_NONCE_BYTES:]
        return AESGCM(self._derive_key(peer, "share")).decrypt(nonce, body, None).hex()

    def _derive_key(self, peer: str, use: str) -> bytes:
        kdf = HKDF(hashes.SHA256(), _KEY_BYTES, self._nonce.encode(), use.encode())
        return kdf.derive(self._secrets[peer])


def encode_secret(secret: bytes) -> torch.Tensor:
    """Return a secret in the form that a site's state holds."""
    return torch.tensor(list(secret), dtype=torch.uint8)
