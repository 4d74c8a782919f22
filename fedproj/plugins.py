"""Discovery of strategies, clients and adapters by file name, in the app and then in the installation."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from fedproj.errors import FedprojError, describe_exception, suggest_choice

PLUGIN_PACKAGES = ("strategies", "clients", "adapters")
_LIBRARY = Path(__file__).resolve().parent
BUILT_IN_APP = _LIBRARY / "app" if (_LIBRARY / "app").is_dir() else _LIBRARY.parent
"""The wheel's copy of the app's files or, in an editable install, the checkout."""


def list_plugins(directories: Iterable[Path]) -> list[str]:
    """List the plug-ins in `directories`. The file `fedvpt_deep.py` is the plug-in `fedvpt-deep`."""
    files = (file for directory in directories for file in directory.glob("[!_.]*.py"))
    return sorted({file.stem.replace("_", "-") for file in files if _is_bundled(file)})


def check_plugin_name(package: str, name: str, known_names: list[str]) -> None:
    """Refuse a `name` that is not in `known_names`. Nothing is imported."""
    if not _is_bundled(file := Path(f"{name.replace('-', '_')}.py")):
        raise FedprojError(
            f"{package}/{file} cannot be a plug-in, because Flower leaves files named test_*.py and "
            "*_test.py out of the app bundle: rename it"
        )
    if name not in known_names:
        raise FedprojError(f"{package}/ has no {name!r}; {suggest_choice(name, known_names)}")


def get_search_path(package: str) -> list[Path]:
    """Return the app's directory for `package`, if there is one, and then the built-in one.

    Both become the package's `__path__`, so a plug-in can import a built-in module that it has no copy of.
    """
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        sys.modules[package] = importlib.util.module_from_spec(spec)
    module = importlib.import_module(package)
    module.__path__ = [*dict.fromkeys([*module.__path__, str(BUILT_IN_APP / package)])]
    return [*map(Path, module.__path__)]


def load_plugin[T](package: str, name: str, base: type[T]) -> type[T]:
    """Import the plug-in `name` and return the last subclass of `base` that its file defines."""
    search_paths = {each: get_search_path(each) for each in PLUGIN_PACKAGES}
    check_plugin_name(package, name, list_plugins(search_paths[package]))
    try:
        module = importlib.import_module(f"{package}.{name.replace('-', '_')}")
    except (ImportError, SyntaxError, NameError, AttributeError) as error:
        raise FedprojError(f"cannot import {name!r} from {package}/: {describe_exception(error)}") from error
    subclasses = [
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, base) and each.__module__ == module.__name__
    ]
    if not subclasses:
        raise FedprojError(f"{module.__file__} defines no subclass of {base.__module__}.{base.__name__}")
    return subclasses[-1]


def compute_code_fingerprint() -> str:
    """Hash the library and the plug-ins, as this process would import them."""
    digest = hashlib.sha256()
    for directories in ([_LIBRARY], *map(get_search_path, PLUGIN_PACKAGES)):
        files = {
            file.relative_to(directory): file
            for directory in reversed(directories)
            for file in directory.rglob("[!.]*.py")
        }
        for name, file in sorted(files.items()):
            if _is_bundled(file) and name.parts[0] != "app":  # the wheel's copy of the app
                digest.update(file.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def _is_bundled(file: Path) -> bool:
    return not (file.stem.startswith("test_") or file.stem.endswith("_test"))
