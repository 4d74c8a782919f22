"""What a new run takes from the results of the run that it continues."""

from pathlib import Path
from typing import Any

from fedproj.errors import FedprojError
from fedproj.results.files import RESULTS_FILE
from fedproj.settings import Settings, Trait
from fedproj.storage import read_json


def read_finished_results(directory: Path) -> dict[str, Any] | None:
    """Return the results in a directory, if they are those of a completed run."""
    results = read_json(directory / RESULTS_FILE) if (directory / RESULTS_FILE).is_file() else {}
    return results if results.get("status") == "completed" else None


def read_stored_settings(out: str) -> dict[str, Any]:
    """Return the settings of the finished run in `out`, or none if `out` is empty."""
    return read_json(Path(out, RESULTS_FILE))["settings"] if out else {}


def inherit_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in, from the run that is continued, the settings that are still at their defaults."""
    if not given.get("continue-from"):
        return given
    directory = Path(str(given["continue-from"])).expanduser().resolve()
    if (results := read_finished_results(directory)) is None:
        raise FedprojError(f"continue-from needs a finished run, and {directory} is not one")
    if results.get("cross_validation") or results["settings"].get("folds"):
        raise FedprojError(f"{directory} is a cross-validation, which cannot be continued")
    defaults = Settings.get_flower_defaults()
    inherited = {k: v for k, v in results["settings"].items() if k not in Settings.list_keys(Trait.PER_RUN)}
    merged = given | inherited | {k: v for k, v in given.items() if v != defaults.get(k)}
    if inherited.get("withdraw") and given.get("withdraw"):  # a site that has withdrawn stays so
        merged["withdraw"] = f"{inherited['withdraw']},{given['withdraw']}"
    return merged
