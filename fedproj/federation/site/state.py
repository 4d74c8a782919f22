"""What a site keeps on its own disk between messages.

The server numbers its exchanges, and each item is stored under the number of the exchange that
wrote it. When a run resumes from a checkpoint its numbers start again from there, and whatever
the lost exchanges wrote is dropped. So a resumed run equals an unbroken one.
"""

from pathlib import Path

from fedproj.errors import FedprojError
from fedproj.tensors import StateDict, load_tensors, save_tensors


class SiteState:
    """Named items of tensors, as they stood before exchange `step`."""

    def __init__(self, directory: Path, step: int, checkpoint_step: int) -> None:
        self._directory, self._step = directory, step
        self._latest: dict[str, Path] = {}
        for path in sorted(directory.glob("*@*.safetensors"), key=_get_write_step):
            name = path.stem.rpartition("@")[0]
            if _get_write_step(path) >= step:
                path.unlink()
                continue
            if name in self._latest and _get_write_step(path) <= checkpoint_step:
                self._latest[name].unlink()  # no resume can go back that far
            self._latest[name] = path

    def __getitem__(self, name: str) -> StateDict:
        if name not in self._latest:
            raise FedprojError(f"its state directory has lost the item {name!r}")
        return load_tensors(self._latest[name])[0]

    def __setitem__(self, name: str, tensors: StateDict) -> None:
        self._latest[name] = self._directory / f"{name}@{self._step}.safetensors"
        save_tensors(self._latest[name], tensors)

    def discard_item(self, name: str) -> None:
        """Remove an item for good, even if the run resumes. That suits only what can be computed again."""
        self._latest.pop(name, None)
        for path in self._directory.glob(f"{name}@*.safetensors"):
            path.unlink()

    def get(self, name: str) -> StateDict:
        """Return an item, or no tensors if it was never written."""
        return self[name] if name in self._latest else {}


def _get_write_step(path: Path) -> int:
    return int(path.stem.rpartition("@")[2])
