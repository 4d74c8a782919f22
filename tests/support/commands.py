"""The installed command and the checkout."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FEDPROJ = str(Path(sys.executable).with_name("fedproj"))


def format_arguments(settings):
    return [f"{key.replace('_', '-')}={value}" for key, value in settings.items()]
