"""The Hugging Face hub client's timeout, and messages for its failed requests."""

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from fedproj.errors import get_first_line

# The client passes this to `select`, which raises OverflowError beyond 24 days. Users set such values to
# mean "no timeout".
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


def describe_hub_error(error: BaseException, repository: str) -> str:
    """Return the cause of `error`, with the steps to get access if `repository` is gated."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, GatedRepoError):
        cause = cause.__cause__
    if cause is None:
        return get_first_line(error)
    return (
        f"the repository is gated. Accept its terms at https://huggingface.co/{repository}, and then run "
        "`hf auth login` or set HF_TOKEN"
    )
