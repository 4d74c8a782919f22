"""The Flower app that a command works on, and the creation of a new one."""

import re
import shutil
from pathlib import Path

import tomli_w

from fedproj.errors import FedprojError
from fedproj.plugins import BUILT_IN_APP, PLUGIN_PACKAGES
from fedproj.settings import Settings

_APP_FILES = ("server_app.py", "client_app.py")
_MAX_APP_NAME_LENGTH = 32  # Flower's limit
_EXAMPLE_STRATEGY = '''"""An example to rename and change. `fedproj run strategy=example` runs it."""

from fedproj.federation.strategy import Strategy


class DampedAveraging(Strategy):
    """Averages LoRA updates, and keeps a tenth of the previous round's model."""

    defaults = {"adapter": "lora"}

    def refine(self, aggregated):
        return {name: value.lerp(self.model[name], 0.1) for name, value in aggregated.items()}
'''


def find_app() -> Path | None:
    """Return the working directory if it holds an app."""
    return Path.cwd() if all(Path(name).is_file() for name in (*_APP_FILES, "pyproject.toml")) else None


def write_app(directory: Path) -> None:
    """Write an app with one example strategy. It uses the installed library and built-in plug-ins."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise FedprojError(f"{directory} exists and is not an empty directory")
    name = re.sub(r"[^a-z0-9]+", "-", directory.resolve().name.lower()).strip("-")
    project = {
        "name": f"app-{name}"[:_MAX_APP_NAME_LENGTH].strip("-"),
        "version": "0.1.0",
        "dependencies": [],
    }
    app = {
        "publisher": "fedproj",
        "fab-include": ["/*_app.py", *(f"/{package}/**/*.py" for package in PLUGIN_PACKAGES)],
        "components": {"serverapp": "server_app:app", "clientapp": "client_app:app"},
        "config": Settings.get_flower_defaults(),
    }
    try:
        for package in PLUGIN_PACKAGES:
            (directory / package).mkdir(parents=True)
            (directory / package / "__init__.py").write_text(
                f'"""This app\'s own {package}, one in each file."""\n'
            )
        for file in _APP_FILES:
            shutil.copyfile(BUILT_IN_APP / file, directory / file)
        (directory / "strategies/example.py").write_text(_EXAMPLE_STRATEGY)
        pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
        (directory / "pyproject.toml").write_text(pyproject, encoding="utf-8")
    except OSError as error:
        raise FedprojError(f"cannot write {directory}: {error.strerror}") from error
