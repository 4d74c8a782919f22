"""One preprocessing for all sites, from the run's settings, the node configs and the sites' intensities."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from fedproj.data.options import Preprocessing
from fedproj.errors import FedprojError
from fedproj.federation.protocol import ClientInfo
from fedproj.settings import AUTO, Settings


def negotiate_preprocessing(
    settings: Settings, sites: Collection[ClientInfo], stored: Preprocessing | None
) -> Preprocessing:
    """Return the run's preprocessing. `stored` is that of the model so far, which cannot change."""
    requests = {"the run": settings}
    requests |= {
        f"site {site.name!r}": Settings.from_table(site.preprocessing_settings)
        for site in sites
        if site.preprocessing_settings
    }
    resizes: dict[str, Any] = {
        source: each.resize for source, each in requests.items() if each.resize != AUTO
    }
    ranges = {
        source: each.get_intensity_range()
        for source, each in requests.items()
        if each.intensity_range != AUTO
    }
    if stored:
        resizes["the model"] = stored.resize
        if stored.intensity_range or stored.version == 1:
            ranges["the model"] = stored.intensity_range
    resize, intensity_range = (
        _get_agreed_value("resize", resizes),
        _get_agreed_value("intensity-range", ranges),
    )
    if stored and "the model" in ranges:
        return stored
    measured = [site.intensity_range for site in sites if site.intensity_range]
    if measured and not intensity_range:
        intensity_range = min(low for low, _ in measured), max(high for _, high in measured)
    if stored:  # it has seen only images that define black and white themselves
        return dataclasses.replace(stored, intensity_range=intensity_range)
    channels = {each.get_channels() for each in requests.values()} - {()}
    return Preprocessing(
        resize=resize or Preprocessing.resize,
        channels=channels.pop() if len(channels) == 1 else settings.get_channels(),
        intensity_range=intensity_range,
        apply_dicom_window=not ranges,
    )


def _get_agreed_value(setting: str, values: Mapping[str, Any]) -> Any:
    if len(set(values.values())) > 1:
        described = ", ".join(f"{source} has {value or 'none'}" for source, value in values.items())
        raise FedprojError(
            f"{setting} must be the same for all sites and for the whole life of a model, but {described}"
        )
    return next(iter(values.values()), None)
