"""The union of the sites' classes, and its division into tasks."""

from fedproj.data.dataset import check_class_count
from fedproj.data.names import MAX_CLASSES, get_class_key
from fedproj.data.schedule import order_classes, split_into_tasks
from fedproj.errors import FedprojError, format_names
from fedproj.events import logger
from fedproj.federation.server.federation import Federation
from fedproj.federation.server.secure_sum import Cohort


def plan_tasks(
    federation: Federation, uses_backlog: bool, has_exact_tasks: bool, rebuilt_tasks: list[list[str]] | None
) -> None:
    """Append tasks for the classes that the run does not know. A withdrawal keeps the `rebuilt_tasks`."""
    settings, state, sites = federation.settings, federation.state, federation.sites.values()
    known_keys = {*map(get_class_key, state.classes)}
    spellings = sorted((name for site in sites for name in site.classes), reverse=True)
    new_classes = {key: name for name in spellings if (key := get_class_key(name)) not in known_keys}
    if (class_count := len(known_keys) + len(new_classes)) > MAX_CLASSES:
        raise FedprojError(f"the sites have {class_count:,} classes; the limit is {MAX_CLASSES:,}")
    if settings.epsilon and not settings.has_class_file:
        logger.info(
            "Under epsilon, a class is named only if one site has more than about "
            f"{settings.get_budget().class_threshold:.0f} "
            f"images or groups of it, and {len(new_classes)} new ones are. A class-order file makes all "
            "names public"
        )
    check_class_count([*known_keys, *new_classes.values()])
    tested = {name for site in sites for name in site.test_only_classes}
    if unknown := sorted(name for name in tested if get_class_key(name) not in {*known_keys, *new_classes}):
        logger.info(
            f"No site has training images of {format_names(unknown)}, so their test images are not scored"
        )
    backlog = sum(site.backlog_images for site in sites)
    if backlog and not uses_backlog:
        logger.info(f"{settings.strategy} cannot use the {backlog:,} new images of old classes; moments can")
        state.discard_backlog(sites)
    if not (new_classes or (backlog and uses_backlog)):
        raise FedprojError("the sites have no training images of a new class")

    exclude_small_classes(federation, [*(state.classes if uses_backlog else ()), *new_classes.values()])
    excluded = {*map(get_class_key, state.excluded_classes or ())}
    if new_classes and not state.classes and not new_classes.keys() - excluded:
        raise FedprojError(_format_shortage("every class has", settings.min_class_images))
    if not uses_backlog:  # a small class stays unknown, so that a later run can learn it as a new one
        new_classes = {key: name for key, name in new_classes.items() if key not in excluded}
        if not new_classes or len(known_keys) + len(new_classes) < 2:
            raise FedprojError(_format_shortage("too many classes have", settings.min_class_images))

    if rebuilt_tasks is not None:
        tasks = [[name for name in task if get_class_key(name) in new_classes] for task in rebuilt_tasks]
        state.add_tasks([task for task in tasks if task])
        if lost := [
            name for task in rebuilt_tasks for name in task if get_class_key(name) not in new_classes
        ]:
            logger.warning(
                f"The remaining sites have too few images of {format_names(lost)} to keep them in the model"
            )
    elif new_classes:
        classes = order_classes(list(new_classes.values()), settings.class_order, settings.seed)
        default_count = 1 if known_keys else max(1, min(settings.tasks, len(classes) // 3))
        state.add_tasks(split_into_tasks(classes, settings.tasks if has_exact_tasks else default_count))
    else:
        logger.info(f"No class is new, so the last task is repeated with {backlog:,} new images")
        state.add_tasks([])


def exclude_small_classes(federation: Federation, classes: list[str]) -> None:
    """Count the new images of `classes` in a secure sum, and exclude those under `min-class-images`."""
    minimum = federation.settings.min_class_images
    if minimum == 1 or federation.settings.epsilon:
        federation.state.exclude_classes([], classes)
        return
    total = Cohort.run_with_retries(
        federation, lambda cohort: cohort.compute_sum("count_new_images", {}, classes=classes)
    )
    counts = dict(zip(classes, total["counts"].round().tolist(), strict=True))
    small = [name for name in classes if 0 < counts[name] < minimum]
    if small:
        logger.warning(
            f"Not trained on, with fewer than min-class-images={minimum} new images: "
            f"{format_names(sorted(small))}"
        )
    federation.state.exclude_classes(small, [name for name in classes if counts[name] >= minimum])


def _format_shortage(subject: str, minimum: int) -> str:
    return (
        f"{subject} fewer than min-class-images={minimum} training images, so nothing can be learnt: add "
        "images, or lower min-class-images"
    )
