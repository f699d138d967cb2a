"""An evaluation's report on a terminal."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from ..errors import escape_control_characters
from .bootstrap import Estimate
from .input_summary import describe_unused_input
from .reports import Report

_HEADINGS = {
    "auroc": "AUROC",
    "auroc_gain": "gain",
    "prediction_rejection_ratio": "rejection ratio",
    "calibration_error": "calibration",
}


def show_report(report: Report, out: Path) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    state = "calibrated" if report["calibrated"] else "uncalibrated"
    head = f"{out}: {report['rows']:,} rows in {report['groups']:,} groups, {state}; {report['interval']:.0%} intervals"
    lines = [head, *describe_unused_input(report)]
    for name, foreign_report in report.get("foreign", {}).items():
        lines += [f"{name}: {line}" for line in describe_unused_input(foreign_report)]
    if report["calibrated"] and report["calibration_overlap"] is None:
        lines.append("Not checked for the calibration's rows: only the account that calibrated has their digests.")
    console.print(escape_control_characters("\n".join(lines)), soft_wrap=True)
    for name, estimate in (report["quality"] | report["abstention"]).items():
        console.print(f"  {name.replace('_', ' '):21}{_shown(estimate)}")
    if report["promise"]:
        console.print(f"  {'promised':21}{report['promise']['risk']:.3f} at most")

    sections = [
        ("wrong answers", report.get("errors"), "max_probability"),
        ("unanswerable", report.get("unanswerable"), report.get("unanswerable_baseline", "")),
        *((name, entry["scores"], "max_probability") for name, entry in report.get("foreign", {}).items()),
    ]
    reasons = set()
    for title, scores, baseline in sections:
        if scores:
            figures = [name for name in _HEADINGS if name in scores["uncertainty"]]
            table = Table("", *(_HEADINGS[name] for name in figures), box=None, padding=(0, 1, 0, 0), pad_edge=False)
            between = "\n" if len(figures) > 2 else " "  # so that the table fits 80 columns
            for score, found in scores.items():
                table.add_row(
                    score.replace("_probability", " prob."), *(_shown(found[name], between) for name in figures)
                )
                reasons |= {found[name]["reason"] for name in figures} - {None}
            heading = f"\nFinding {title} (the gain is in AUROC, over {baseline.replace('_', ' ')})"
            console.print(escape_control_characters(heading), soft_wrap=True)
            console.print(table)
    if reasons:
        console.print(f"\nWhere there is no figure: {'; '.join(sorted(reasons))}.")


def _shown(estimate: Estimate, between: str = " ") -> str:
    if estimate["value"] is None:
        return "-"
    interval = "" if estimate["low"] is None else f"{between}[{estimate['low']:.3f}, {estimate['high']:.3f}]"
    return f"{estimate['value']:.3f}{interval}"
