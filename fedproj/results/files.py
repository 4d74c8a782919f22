"""The names in a run's directory, and finding a model among them."""

from pathlib import Path
from urllib.parse import unquote

from fedproj.errors import FedprojError, format_names, suggest_choice

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
CURVES_DIRECTORY = "tensorboard"
SITES_DIRECTORY = "sites"
STATE_DIRECTORY = "state"
MANIFEST_FILE, HISTORY_FILE = "images.json", "history.json"
LEDGER_FILE = "privacy-ledger.json"
UNREADABLE_FILE, SKIPPED_FILE, CHANGED_FILE = "unreadable.json", "skipped.json", "changed.json"


def get_fold_directory(run: Path, fold_index: int) -> Path:
    """Return the directory of one fold of a cross-validation."""
    return run / f"fold-{fold_index + 1}"


def get_site_directory(run: Path, name: str) -> Path:
    """Return a simulated site's directory. A name from a data set's column may hold any character."""
    return run / SITES_DIRECTORY / name.replace("%", "%25").replace("/", "%2F").replace("..", "%2E.")


def list_simulated_sites(run: Path) -> list[str]:
    """Name the sites that have a directory in a run's. Real sites keep theirs to themselves."""
    return sorted(unquote(each.name) for each in (run / SITES_DIRECTORY).glob("*/"))


def find_model(run: Path, site: str | None) -> Path:
    """Return the model that a site is tested with or, for no site, the federation's."""
    if not run.exists():
        raise FedprojError(f"there is no run at {run}")
    common, sites = run if run.is_file() else run / MODEL_FILE, list_simulated_sites(run)
    if site is not None and not sites:
        raise FedprojError(
            f"{run} holds no sites. A real site keeps its model in <state-dir>/<run's id>: "
            "name that directory, and no site"
        )
    if site is not None and site not in sites:
        raise FedprojError(f"{run} has no site {site!r}; {suggest_choice(site, sites)}")
    personal = [name for name in sites if (get_site_directory(run, name) / MODEL_FILE).exists()]
    if site is not None and site in personal:
        return get_site_directory(run, site) / MODEL_FILE
    if common.exists():
        return common
    if (fold := get_fold_directory(run, 0)).exists():
        raise FedprojError(
            f"{run} is a cross-validation. Name a fold, such as {fold}, or run again without folds"
        )
    if personal:
        raise FedprojError(f"{run} has only personal models, so name a site: {format_names(personal)}")
    raise FedprojError(
        f"{run} holds no {MODEL_FILE}: it is not a run, no task has ended yet, or only its sites have models"
    )
