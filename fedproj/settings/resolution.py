"""The resolution of the values that a user gave into a run's complete settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedproj.data.locate import locate_dataset
from fedproj.data.options import DRAWN_PARTITIONS
from fedproj.errors import FedprojError, suggest_choice
from fedproj.settings import AUTO, Settings, Trait
from fedproj.settings.model import BACKBONE_SCHEMES

_DEFAULT_BACKBONE_IMAGE_SIZE = 112


def drop_auto_values(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `table` whose value is not "auto"."""
    return {key: value for key, value in table.items() if value != AUTO}


def resolve_settings(values: Mapping[str, Any], settings_type: type[Settings] = Settings) -> Settings:
    """Validate `values`, locate the data set, and make paths absolute."""
    table = settings_type.from_table(values).to_table()
    dataset = table["dataset"] = locate_dataset(table["dataset"])
    if table["labels"] != AUTO and not Path(dataset, table["labels"]).exists():
        path = Path(table["labels"]).expanduser()  # it may be relative to the working directory instead
        table["labels"] = str(path.resolve()) if path.is_file() else table["labels"]
    if dataset == "digits" and table["partition"] not in (known := (*DRAWN_PARTITIONS, "folders")):
        raise FedprojError(
            f"partition={table['partition']} is not valid: {suggest_choice(table['partition'], known)}"
        )
    if not table["image-size"] and table["backbone"] == Settings.model_fields["backbone"].default:
        table["image-size"] = _DEFAULT_BACKBONE_IMAGE_SIZE
    for key in settings_type.list_keys(Trait.PATH):
        if _is_path(key, table[key]):
            path = Path(table[key]).expanduser().resolve()
            if key != "out" and not path.exists():
                raise FedprojError(f"{key}: there is nothing at {path}")
            table[key] = str(path)
    return settings_type.from_table(table)


def _is_path(key: str, value: str) -> bool:
    if key == "backbone":
        return not value.startswith(BACKBONE_SCHEMES) and (Path(value).name != value or Path(value).is_dir())
    return bool(value) and not (key == "class-order" and value in ("shuffled", "sorted"))
