"""The pictures of `credal evaluate`. They are drawn without pyplot, which would want a display."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import escape_control_characters
from ..hf.calibration import Promise
from .reports import Report

_COLOURS = {"uncertainty": "#0072b2", "max_probability": "#e69f00", "entropy": "#009e73", "vacuity": "#999999"}
_COLOURS |= {"width": "#d55e00", "together": "#cc79a7"}
_MARK: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def plot_answers(report: Report, folder: Path) -> None:
    """Nothing is drawn for a model that declined every question."""
    if report["reliability"]:
        for name, draw in (("risk_coverage", _risk_coverage), ("reliability", _reliability)):
            figure = Figure(figsize=(6.4, 4.8), layout="constrained")
            axes = figure.subplots()
            draw(axes, report)
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
            figure.savefig(folder / f"{name}.png", dpi=150)


def plot_texts(files: Mapping[str, Mapping[str, np.ndarray]], promise: Promise | None, folder: Path) -> None:
    """How each score is distributed in each file."""
    names = list(next(iter(files.values())))
    figure = Figure(figsize=(3.2 * len(names), 4), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True)
    for axes, name in zip(panels, names, strict=True):
        lines = [axes.ecdf(scores[name]) for scores in files.values()]
        axes.set_xlabel("1 − max probability" if name == "max_probability" else name)
        axes.grid(alpha=0.25)
    labels = [escape_control_characters(name).replace("$", r"\$") for name in files]
    if promise:
        lines, labels = [*lines, panels[0].axvline(promise.threshold, **_MARK)], [*labels, "threshold"]
    panels[0].set_ylabel("share of texts at or below")
    figure.legend(lines, labels, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(folder / "distributions.png", dpi=150)


def _risk_coverage(axes: Axes, report: Report) -> None:
    coverage = report["risk_coverage"]["coverage"]
    for name, curve in report["risk_coverage"]["risk"].items():
        ours = name == "uncertainty"
        axes.plot(coverage, curve["value"], color=_COLOURS[name], label=_label(name), linewidth=2.5 if ours else 1.2)
        if ours and curve["low"]:
            axes.fill_between(coverage, curve["low"], curve["high"], color=_COLOURS[name], alpha=0.15, linewidth=0)
    if report["promise"]:
        axes.axhline(report["promise"]["risk"], label="promised risk", **_MARK)
        reached = [report["abstention"][name]["value"] for name in ("coverage", "risk")]
        if None not in reached:
            axes.plot(*reached, "ko", label="at the threshold")
    axes.set(xlabel="share of questions answered", ylabel="share of answers that are wrong")
    axes.set(xlim=(0, 1.01), ylim=(-0.01, 1.01))


def _reliability(axes: Axes, report: Report) -> None:
    axes.axline((0, 0), (1, 1), **_MARK)
    for name, bins in report["reliability"].items():
        points, rows = (bins["predicted"], bins["observed"]), np.array(bins["rows"])
        axes.plot(*points, color=_COLOURS[name], label=_label(name))
        axes.scatter(*points, s=400 * rows / rows.sum(), color=_COLOURS[name])
    axes.set(xlabel="predicted probability of error (a dot's area is its share of rows)", ylabel="share that is wrong")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))


def _label(name: str) -> str:
    return name.replace("_", " ")
