"""The counts about its data that a site reports to the server."""

from pydantic import BaseModel


class DataSummary(BaseModel):
    """In a drawn partition, the first site reports the files and images that no site holds."""

    unreadable_images: int = 0
    skipped_files: int = 0
    """All files that are not used as images, the unreadable ones included."""
    duplicate_images: int = 0
    """The copies beyond the first of each image."""
    conflicting_images: int = 0
    """The images that have a copy with another label."""
    unscored_images: int = 0
    """The test images that are left out because the model has been trained on them, or on a copy."""
    shared_group_images: int = 0
    """The test images whose group also has training images."""
    changed_images: int = 0
    """The images that a resume left out under `accept-changes`."""
