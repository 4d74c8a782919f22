"""The log lines about the sites and their data before a run, and about its outcome."""

from fedproj.data.names import get_class_key
from fedproj.errors import format_names
from fedproj.events import format_duration, logger
from fedproj.federation.server.federation import Federation
from fedproj.model.backbone import Backbone
from fedproj.results.caveats import describe_scores
from fedproj.results.run_results import RunResults

_COUNT_NOTICES = {
    "unreadable_images": "{count:,} images at {sites} are unreadable; unreadable.json there names them",
    "skipped_files": "{count:,} files are skipped at {sites}; skipped.json there gives the reasons",
    "duplicate_images": "{count:,} images at {sites} are copies of others",
    "conflicting_images": "{count:,} images at {sites} have a copy with another label; see fedproj check",
    "unscored_images": "{count:,} test images at {sites} are not scored, as they may have been trained on",
    "shared_group_images": "{count:,} test images at {sites} are of a group that also has training images",
    "changed_images": "{count:,} changed images are left out at {sites}; changed.json there names them",
}


def report_sites(federation: Federation, backbone: Backbone) -> None:
    """Log the counts that the sites reported, and what differs from the user's likely expectation."""
    sites = [federation.sites[name] for name in sorted(federation.sites)]
    if any(site.simulated_site_count for site in sites):
        logger.info(f"Data: {federation.settings.dataset}, partition {federation.settings.partition}")
    for key, notice in _COUNT_NOTICES.items():
        if counts := {site.name: count for site in sites if (count := getattr(site.summary, key))}:
            logger.info(notice.format(count=sum(counts.values()), sites=format_names(counts)))
    if len(sites) == 1:
        logger.warning("There is only one site, so the server sees that site's own updates and sums")
    if not (federation.settings.epsilon or any(site.test_images for site in sites)):
        logger.info(
            "There are no test images. Each class needs two groups for a split; group-by=none ignores groups"
        )
    if intensity_range := federation.state.preprocessing.intensity_range:
        low, high = intensity_range
        logger.info(f"High-bit-depth images are black at {low:g} and white at {high:g}")
        margin = (high - low) / 4
        if beyond := [
            s.name
            for s in sites
            if s.intensity_range
            and (s.intensity_range[0] < low - margin or s.intensity_range[1] > high + margin)
        ]:
            logger.info(f"The values at {format_names(beyond)} go well beyond that range, and are clipped")
    on_cpu = all(site.simulated_site_count and site.hardware.startswith("cpu") for site in sites)
    if on_cpu and backbone.device.type == "cuda":
        logger.info(
            "Flower hides the GPU from the clients. To give it to them, add "
            "--federation-config client-resources-num-gpus=0.25"
        )


def report_additions(federation: Federation) -> None:
    """Say which classes and how many images a resumed run leaves out because they came after its start."""
    sites = federation.sites.values()
    planned = {get_class_key(name) for name in federation.state.classes}
    classes = sorted(
        {name for site in sites for name in site.present_classes if get_class_key(name) not in planned}
    )
    count = sum(site.added_images for site in sites)
    additions = [f"{count:,} images"] * bool(count) + [f"the classes {format_names(classes)}"] * bool(classes)
    if additions:
        logger.info(
            f"Added after the run began, and not part of it: {' and '.join(additions)}. When it has "
            f"finished, continue-from={federation.settings.out} learns them"
        )


def report_outcome(results: RunResults) -> None:
    """Log the final accuracy, with every reason why it may mislead."""
    elapsed = format_duration(results.seconds)
    if results.parent_seconds:
        elapsed += f", and {format_duration(results.parent_seconds)} in earlier runs"
    if (folds := results.cross_validation) and folds.standard_deviation is not None:
        logger.info(
            f"Cross-validated accuracy {folds.mean:.2f}% ± {folds.standard_deviation:.2f} over "
            f"{len(folds.accuracy)} folds, after {elapsed}"
        )
    elif results.final_accuracy is not None:
        logger.info(f"Final accuracy {results.final_accuracy:.2f}% after {elapsed}")
    for sentence in describe_scores(results):
        logger.warning(sentence)
