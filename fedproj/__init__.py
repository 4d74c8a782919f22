"""Federated, class-incremental and personal tuning of a pretrained vision model.

`run` trains and `load` returns the model. Each imports what it needs when it is called.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedproj.errors import FedprojError

if TYPE_CHECKING:
    from fedproj.model.saved import Classifier

__all__ = ["FedprojError", "load", "run"]


def run(
    config: str | os.PathLike[str] | None = None,
    *,
    on: str | None = None,
    verbose: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `fedproj run` does, and return the contents of `results.json`.

    `settings` override those in the TOML file `config`, with underscores for hyphens.
    """
    from fedproj.runtime.launcher import launch_run

    values = {
        key.replace("_", "-"): os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in settings.items()
    }
    return launch_run(Path(config).expanduser() if config else None, values, on, verbose=verbose)


def load(
    run: str | os.PathLike[str],
    site: str | None = None,
    *,
    device: str = "auto",
    backbone: str | os.PathLike[str] | None = None,
) -> "Classifier":
    """Return the model in a run's directory, or that of one of its sites. Flower is not needed.

    `run` may also be a real site's directory for the run, or a model's file. `backbone` is a directory
    with the frozen weights, for a machine where the run's own name or path does not lead to them.
    """
    from fedproj.results.files import find_model

    path = find_model(Path(run).expanduser().resolve(), site)

    from fedproj.model.saved import Classifier

    return Classifier(path, device, str(Path(backbone).expanduser().resolve()) if backbone else None)
