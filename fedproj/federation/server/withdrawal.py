"""`withdraw` with `continue-from`: a new model from the remaining sites' images of the parent run.

Nothing is subtracted. The withdrawn site need not take part, and no stored tensor is reused.
"""

from collections import Counter
from collections.abc import Mapping

from fedproj.errors import FedprojError, format_names, suggest_choice
from fedproj.events import logger
from fedproj.federation.protocol import ClientInfo
from fedproj.results.run_results import RunResults
from fedproj.settings import Settings


def list_new_withdrawals(settings: Settings, parent: RunResults) -> list[str]:
    """List the sites in `withdraw` whose images are in the model of `parent`."""
    earlier = Settings.from_table({"withdraw": parent.settings.get("withdraw", "")}).list_withdrawn_sites()
    known = {site for run in parent.lineage for site in run.sites}
    names = [site for site in settings.list_withdrawn_sites() if site not in earlier]
    for site in names:
        if site not in known:
            raise FedprojError(f"withdraw={site}: the run has no such site; {suggest_choice(site, known)}")
    if names and not parent.sites.keys() - names:
        raise FedprojError(f"withdraw={settings.withdraw} leaves no site")
    return names


def check_remaining_sites(settings: Settings, parent: RunResults, sites: Mapping[str, ClientInfo]) -> None:
    """Refuse to rebuild the model if images of the remaining sites would be lost from it."""
    learnt: Counter[str] = Counter()
    for run in parent.lineage:
        learnt.update(run.sites)
    reduced = [
        site
        for site in sorted(learnt.keys() - settings.list_withdrawn_sites())
        if site not in sites or (sites[site].train_images < learnt[site] and not settings.epsilon)
    ]
    if reduced and not settings.accept_changes:
        raise FedprojError(
            f"a withdrawal rebuilds the model, but {format_names(reduced)} cannot provide all images that "
            "it has "
            "learnt from them. Add accept-changes=true to rebuild it from the images that are left"
        )
    work = "tuned and summed again" if settings.rounds else "summed again"
    logger.info(
        f"The model is rebuilt without {format_names(settings.list_withdrawn_sites())}: the other sites' "
        f"images are {work}"
    )
