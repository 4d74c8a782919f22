"""The schemas of the messages between the server and the sites. Importing this does not import Flower."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from fedproj.data.options import Preprocessing
from fedproj.data.schedule import Task
from fedproj.data.summary import DataSummary
from fedproj.model.layout import Layout
from fedproj.privacy.identity import SignedKey
from fedproj.tensors import StateDict

DATA_CHANGED_CODE = 100
"""The code of an error reply that stops the run. Other errors exclude the site from one exchange."""
WITHDRAWN_CODE = 101
"""The code of a withdrawn site's reply to the handshake. Its reason is the site's name."""
WEIGHT_TOTAL, LOSS_TOTAL = "_weight", "_loss"
"""The tensors that a masked update has beyond those that were sent."""
CODE_MISMATCH = (
    "runs other code than the server: install one version everywhere, and stop any local SuperLink that "
    "was started from another directory"
)
BACKBONE_MISMATCH = "has other backbone weights or preprocessing than the server"


class RunIdentity(BaseModel, frozen=True):
    """The location of a run's site state: under `out` in a simulation, under `id` at a real site."""

    id: str
    out: str
    first_task: int = 0
    """The number of tasks that it inherited from the run that it continues."""
    fold_index: int = 0
    rebuilds: "RunIdentity | None" = None
    """In a withdrawal, the run whose images the sites learn again."""


class Ancestor(BaseModel, frozen=True):
    """An earlier run of the model, as a site needs it to find which of its images are learnt."""

    id: str
    out: str
    sites: tuple[str, ...]
    deferred_classes: tuple[str, ...]
    has_same_split: bool
    """Whether splitting its images again, without its history, gives them the roles that they had."""


class SumTerms(BaseModel, frozen=True):
    """What one site needs to take part in one secure sum."""

    nonce: str
    site_count: int
    cohort_digest: str
    peers: dict[str, SignedKey]
    """Its neighbours."""
    weights_by_images: bool = True
    has_open_attempt: bool = False
    """Whether a late reply could still complete an earlier attempt at this round."""


class Request(BaseModel, frozen=True):
    """Everything but the tensors in a message to a site. A new process can act on it."""

    action: str
    """The client's method to call, or one of the protocol's own actions."""
    site: str
    """The name that the site gave in the handshake; empty before that."""
    client: str
    """The plug-in under `clients/`."""
    settings: dict[str, Any]
    layout: Layout
    run: RunIdentity
    preprocessing: Preprocessing = Preprocessing()
    code_fingerprint: str = ""
    backbone_fingerprint: str = ""
    session_id: str
    """Differs each time the server starts, so that sites list their images again."""
    step: int
    checkpoint_step: int
    """The number of this exchange, and of the last one that a checkpoint covers."""
    task: Task
    round: int
    """From 1 within the task, and 0 before the first."""
    has_parcel: bool = False
    """Whether the site has been sent a parcel for this task."""
    is_last: bool = False
    """Whether this is the run's last evaluation, or the unmasking of its sum."""
    excluded_classes: list[str] = []
    """The classes under `min-class-images`, whose training images must not be used."""
    sum_terms: SumTerms | None = None
    arguments: dict[str, Any] = {}


class DataInfo(BaseModel, frozen=True):
    """What a site reports about its images in the handshake. `epsilon` leaves the optional fields out."""

    classes: list[str]
    test_only_classes: list[str] = []
    train_images: int
    test_images: int = 0
    summary: DataSummary = DataSummary()
    present_classes: list[str] = []
    added_images: int = 0
    """The classes that it has now, and the images that were added after the run began."""
    new_images: int
    """Training images that no earlier run has learnt."""
    backlog_images: int
    """Those of them whose classes the continued run knew."""
    old_train_images: int = 0
    old_test_images: int = 0
    added_test_images: int = 0
    """Images of the classes that the continued run knew, and those test images that it lacked."""
    has_history: bool
    """False if the site has lost its state of the run that this one continues."""
    intensity_range: tuple[float, float] | None = None


class ClientInfo(DataInfo, frozen=True):
    """A site's reply to the handshake."""

    name: str
    preprocessing_settings: dict[str, Any]
    """Those that its node config sets."""
    code_fingerprint: str
    backbone_fingerprint: str
    hardware: str
    signed_key: SignedKey
    min_peers: int
    """Its key for secure sums, and the fewest other sites that it takes part with."""
    simulated_site_count: int
    """The size of the simulation, or 0 at a real site."""


@dataclass(frozen=True)
class Reply:
    """The result of an action at a site."""

    tensors: StateDict = field(default_factory=dict)
    examples: int = 0
    """The number of images behind it, which is its weight in an average."""
    loss: float = 0.0
    metadata: dict[str, Any] = field(default_factory=dict)
