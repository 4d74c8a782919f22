"""What a reader must know about a run's scores and privacy. The log and the report both show it."""

from fedproj.errors import format_names
from fedproj.results.run_results import RunResults


def describe_scores(results: RunResults) -> list[str]:
    """Return a sentence for each reason why the final accuracy may mislead."""
    sentences = []
    if results.shared_group_images:
        accuracy = results.accuracy_without_shared_groups
        sentences.append(
            f"The given split leaks: {results.shared_group_images:,} test images are of a group, such as a "
            "patient, that also has training images. Without them, "
            + ("no test image is left" if accuracy is None else f"the accuracy is {accuracy:.2f}%")
        )
    sentences += [
        f"The test set changed before task {run.first_task}: the old classes gained "
        f"{run.test_images_added:,} "
        f"test images and lost {run.test_images_removed:,}. Earlier accuracies and forgetting are not "
        "comparable"
        for run in results.lineage
        if run.test_images_added or run.test_images_removed
    ]
    if count := sum(site.changed_images for site in results.sites.values()):
        sentences.append(f"{count:,} images changed during the run, and were left out from then on")
    if unplanned := [
        name
        for name in results.details.get("small_classes", [])
        if not any(name in task for task in results.tasks)
    ]:
        sentences.append(
            f"Under min-class-images, these classes are neither learnt nor scored: {format_names(unplanned)}"
        )
    if (privacy := results.privacy).epsilon:
        sentences.append(
            f"The model and its scores are differentially private at epsilon {privacy.epsilon:g} and delta "
            f"{privacy.delta:g}. So all accuracies and image counts are noisy"
        )
    if privacy.clear_update_reason:
        sentences.append(describe_clear_updates(privacy.clear_update_reason))
    return sentences


def describe_clear_updates(reason: str) -> str:
    """Return the warning that updates are not masked."""
    return f"The server sees each site's own update and loss, because {reason}"
