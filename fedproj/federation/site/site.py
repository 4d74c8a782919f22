"""A site during one message: its name, images, backbone and state."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fedproj.cores import count_cores_per_site
from fedproj.data.images import ImageSet
from fedproj.data.options import Preprocessing
from fedproj.data.site_manifest import Sample
from fedproj.errors import FedprojError
from fedproj.federation.protocol import BACKBONE_MISMATCH, CODE_MISMATCH, Ancestor, ClientInfo, Request
from fedproj.federation.site.data import DataLocation, SiteData, load_dataset
from fedproj.federation.site.differential_privacy import PrivateReleases
from fedproj.federation.site.secure_sum import create_signed_key
from fedproj.federation.site.state import SiteState
from fedproj.model.backbone import Backbone, load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.spec import save_model
from fedproj.plugins import compute_code_fingerprint
from fedproj.privacy.identity import SiteIdentity
from fedproj.results.files import MODEL_FILE, STATE_DIRECTORY, get_site_directory
from fedproj.settings import Settings, Trait
from fedproj.tensors import StateDict


class WithdrawnError(FedprojError):
    """The site is in `withdraw`, so it reads no image and takes no part."""


class Site:
    """A real site is described by its node config, a simulated one by its partition number."""

    def __init__(self, node_config: Mapping[str, Any], request: Request) -> None:
        self.node_config, self.request = node_config, request
        self.is_real = "data-dir" in node_config
        own_settings = {key: node_config[key] for key in Settings.list_keys(Trait.NODE) if key in node_config}
        self.settings = settings = Settings.from_table(request.settings | own_settings)
        options, split_options = (
            settings.get_source_options(),
            settings.get_split_options(request.run.fold_index),
        )
        if self.is_real:
            path = Path(str(node_config["data-dir"])).expanduser().resolve()
            self.name, index = str(node_config.get("name", path.name)), 0
            default = get_site_directory(Path("~/.local/state/fedproj"), self.name)
            state_directory = Path(str(node_config.get("state-dir", default))).expanduser().resolve()
            options = dataclasses.replace(options, partition="iid")
            location = DataLocation(
                str(path), options, split_options, 1, 1, request.session_id, state_directory
            )
        elif "partition-id" in node_config and "num-partitions" in node_config:
            index, count = int(node_config["partition-id"]), int(node_config["num-partitions"])
            location = DataLocation(
                settings.dataset, options, split_options, count, settings.beta, request.session_id, None
            )
            names = [] if request.site else load_dataset(location).site_names
            self.name = request.site or (names[index] if names else f"site-{index}")
        else:
            raise FedprojError("a node has no data-dir in its node config")
        if self.name in settings.list_withdrawn_sites():
            raise WithdrawnError(self.name)
        self.data = SiteData(location, index, self.name, request)
        self.directory = self.data.directory
        """Where this site keeps what it has of the run."""
        self.lasting_directory = location.state_directory or self.directory
        """Where it keeps its identity, its peers' and its ledger. A simulated site has them in each run."""

    @functools.cached_property
    def identity(self) -> SiteIdentity:
        """The site's long-term secret, and the peers that it knows."""
        return SiteIdentity(self.lasting_directory, self.name)

    @functools.cached_property
    def private_releases(self) -> PrivateReleases:
        """The site's releases under `epsilon`."""
        return PrivateReleases(self)

    @property
    def noise_secret(self) -> bytes:
        """The source of `statistics-noise`. A simulation derives it from the seed, so that it repeats."""
        return self.identity.secret if self.is_real else f"{self.settings.seed} {self.name}".encode()

    @property
    def min_peers(self) -> int:
        """The fewest other sites that it takes a secure sum with."""
        if self.is_real:
            return int(self.node_config.get("min-peers", 1))
        return min(1, int(self.node_config["num-partitions"]) - len(self.settings.list_withdrawn_sites()) - 1)

    @functools.cached_property
    def state(self) -> SiteState:
        """The site's tensors."""
        return SiteState(self.directory / STATE_DIRECTORY, self.request.step, self.request.checkpoint_step)

    @functools.cached_property
    def backbone(self) -> Backbone:
        """The frozen backbone."""
        device = str(self.node_config.get("device", self.settings.device))
        if not self.is_real and "ray._private.worker" in sys.modules:
            device = _configure_ray_actor(device, int(self.node_config["num-partitions"]))
        backbone = str(self.node_config.get("backbone-dir", self.settings.backbone))
        return load_backbone(
            backbone, self.settings.image_size, choose_hardware(device, self.settings.precision)
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """The run's preprocessing with this site's `channels`, since sites may order bands differently."""
        return dataclasses.replace(self.request.preprocessing, channels=self.settings.get_channels())

    def select_images(self, samples: list[Sample]) -> ImageSet:
        """Return those of some images whose classes have been seen so far."""
        store = self.data.open_store(self.settings.image_size, self.preprocessing)
        return ImageSet.from_samples(store, samples, self.request.task.classes)

    def save_personal_model(self, weights: StateDict) -> None:
        """Write this site's own model of the classes so far."""
        save_model(
            self.directory / MODEL_FILE,
            weights,
            self.backbone,
            classes=self.request.task.classes,
            preprocessing=self.preprocessing,
            strategy=self.settings.strategy,
            precision=self.settings.precision,
        )

    def check_identity(self) -> None:
        """Refuse a request that is for another name, code or backbone.

        An authenticated node keeps its id when it restarts, so the server may not know of the restart.
        """
        if self.name != self.request.site:
            raise FedprojError(f"its node now has the name {self.name!r}")
        if _get_code_fingerprint(self.request.session_id) != self.request.code_fingerprint:
            raise FedprojError(f"it {CODE_MISMATCH}")
        if self.backbone.fingerprint != self.request.backbone_fingerprint:
            raise FedprojError(f"it {BACKBONE_MISMATCH}")

    def prepare_run(self) -> ClientInfo:
        """Check the images, make a key for secure sums, and describe the site."""
        arguments = self.request.arguments
        data_info = self.data.prepare_run(
            ancestors=[Ancestor.model_validate(each) for each in arguments["ancestors"]],
            is_resumed=self.name in arguments["known_sites"],
            accept_changes=self.settings.accept_changes,
        )
        _ = self.state  # opening it discards what the exchanges after the last checkpoint wrote
        if self.settings.epsilon:
            data_info = self.private_releases.describe_data(data_info, arguments["public_classes"])
        return ClientInfo(
            name=self.name,
            **dict(data_info),
            preprocessing_settings={
                key: self.node_config[key]
                for key in Settings.list_keys(Trait.PREPROCESSING)
                if key in self.node_config
            },
            code_fingerprint=_get_code_fingerprint(self.request.session_id),
            backbone_fingerprint=self.backbone.fingerprint,
            hardware=str(self.backbone.hardware),
            signed_key=create_signed_key(self),
            min_peers=self.min_peers,
            simulated_site_count=0 if self.is_real else int(self.node_config["num-partitions"]),
        )


def _configure_ray_actor(device: str, site_count: int) -> str:
    """Return the device as a Ray actor sees it, and set its thread count.

    Rounding depends on the thread count. So under Flower's default of two CPUs a client, an actor takes the
    count that `fedproj run` would give it, and both commands give the same result.
    """
    if os.environ.get("OMP_NUM_THREADS") == "2" and not torch.cuda.is_available():
        torch.set_num_threads(count_cores_per_site(site_count))
    return "cuda" if device.startswith("cuda:") else device  # it sees only the GPU that it was assigned


@functools.lru_cache(maxsize=1)
def _get_code_fingerprint(session_id: str) -> str:
    return compute_code_fingerprint()
