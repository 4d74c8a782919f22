"""The report's charts, as data URIs. They hold no user's text: the page does the naming."""

import base64
import io
import itertools
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from fedproj.results.report.groups import Summary

_COLOURS = [to_hex(matplotlib.colormaps["tab10"](index)) for index in range(10)]
_DASH_STYLES = ("solid", "dashed", "dotted")
_MAX_MARKERS = 30


def list_line_styles(count: int) -> list[tuple[str, str]]:
    """Return a colour and a stroke for each line, in words that both matplotlib and CSS know."""
    styles = itertools.cycle((colour, dash_style) for dash_style in _DASH_STYLES for colour in _COLOURS)
    return list(itertools.islice(styles, count))


def plot_lines(series: Sequence[Sequence[Summary | None]], x_label: str, y_label: str) -> str | None:
    """Draw each series against 1, 2, 3..., in a band of one standard deviation. None if all are empty."""
    if not any(itertools.chain(*series)):
        return None
    figure = Figure((4.2, 3.1), layout="constrained")
    axes = figure.add_subplot()
    for points, (colour, dash_style) in zip(series, list_line_styles(len(series)), strict=True):
        steps = np.arange(len(points)) + 1
        means = np.array([point.mean if point else np.nan for point in points])
        spreads = np.array([point.deviation or 0 if point else 0 for point in points])
        marker = "o" if len(points) <= _MAX_MARKERS else None
        axes.plot(steps, means, color=colour, linestyle=dash_style, marker=marker, markersize=3.5)
        if spreads.any():
            axes.fill_between(steps, means - spreads, means + spreads, color=colour, alpha=0.18, linewidth=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fedproj"}):  # the same runs give the same page
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return create_data_uri("image/svg+xml", buffer.getvalue())


def encode_thumbnail(pixels: NDArray[np.uint8]) -> str:
    """Encode an image (h, w, 3)."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return create_data_uri("image/png", buffer.getvalue())


def create_data_uri(kind: str, content: bytes) -> str:
    """Return a data URI of the media type `kind`."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
