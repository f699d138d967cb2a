"""The page's pictures. They are drawn without pyplot, which would want a display."""

import base64
import io
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

type Points = list[dict[str, Any]]
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"]


def picture(series: str, points: Points) -> str:
    """Of a series' measured points, as the source of an image."""
    panels: list[Callable[[Axes, Points], None]] = [_shares, _memory]
    panels.insert(0, {"zero": _rates, "length": _credal_cost}.get(series, _scaling))
    figure = Figure(figsize=(12, max(3.2, 0.27 * len(points) + 1.2)), layout="constrained")
    for axes, draw in zip(figure.subplots(1, len(panels), width_ratios=[4, 4, 3]), panels, strict=True):
        axes.set_prop_cycle(color=_COLOURS)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, points)
    figure.savefig(file := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _scaling(axes: Axes, points: Points) -> None:
    for name in dict.fromkeys(point["name"] for point in points):
        own = [point for point in points if point["name"] == name]
        axes.plot([x["ranks"] for x in own], [x["tokens_per_second"] for x in own], "o-", label=name)
    counts = sorted({point["ranks"] for point in points})
    best = max(point["tokens_per_second"] for point in points if point["ranks"] == counts[0])
    axes.plot(counts, [best * ranks / counts[0] for ranks in counts], "k:", linewidth=1, label="linear")
    axes.set(xlabel="ranks", ylabel="tokens a second", xticks=[n for n in counts if n >= counts[-1] / 16], ylim=0)
    axes.yaxis.set_major_formatter(EngFormatter())
    axes.legend(frameon=False, fontsize="small")


def _rates(axes: Axes, points: Points) -> None:
    _bars(axes, points, [point["tokens_per_second"] for point in points], "tokens a second")
    axes.xaxis.set_major_formatter(EngFormatter())


def _credal_cost(axes: Axes, points: Points) -> None:
    if not (compared := [point for point in points if point["over_softmax"]]):
        return _rates(axes, points)
    costs = [point["over_softmax"] - 1 for point in compared]
    spread = [[abs(x["over_softmax_range"][end] - x["over_softmax"]) for x in compared] for end in (0, 1)]
    _bars(axes, compared, costs, "step time over the softmax twin, with its range", xerr=spread)
    axes.axvline(0, color="black", linewidth=1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _shares(axes: Axes, points: Points) -> None:
    left = [0.0] * len(points)
    for part in points[0]["shares"]:
        shares = [point["shares"][part] for point in points]
        _bars(axes, points, shares, "share of a step", left=left, label=part)
        left = [a + b for a, b in zip(left, shares, strict=True)]
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def _memory(axes: Axes, points: Points) -> None:
    _bars(axes, points, [point["peak_memory_gib"] for point in points], "peak GiB of a rank", color=_COLOURS[-1])
    axes.tick_params(labelleft=False)  # they are beside it
    axes.locator_params("x", nbins=4)


def _bars(axes: Axes, points: Points, values: list[float], title: str, **style: Any) -> None:
    axes.barh(range(len(points)), values, 0.7, **style)
    axes.set_yticks(range(len(points)), [point["label"] + " *" * point["oversubscribed"] for point in points])
    axes.set(xlabel=title, ylim=(len(points) - 0.5, -0.5))
