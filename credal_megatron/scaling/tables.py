"""Plans and profiles as rows of text, for a terminal and for the page."""

from collections.abc import Callable, Mapping
from typing import Any

type Row = Mapping[str, Any]
type Columns = Mapping[str, Callable[[Row], str]]


def in_units(size: float) -> str:
    """Bytes, in powers of 1,000."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _shown(form: str, value: float | None, less: float = 0) -> str:
    return "–" if value is None else format(value - less, form)


def _setting(name: str) -> Callable[[Row], str]:
    return lambda row: str(row["layout"][name])


_COMMON: Columns = {
    "sent": lambda row: in_units(sum(row["sent_bytes"].values())),
    "step s": lambda row: f"{row['step_seconds']:.3g}" if row["step_seconds"] < 100 else f"{row['step_seconds']:,.0f}",
    "tokens/s": lambda row: f"{row['tokens_per_second']:,.0f}",
    "MFU": lambda row: _shown(".0%", row["mfu"]),
}
PLAN: Columns = {
    **{
        short: _setting(name)
        for short, name in {"DP": "data", "TP": "tensor", "PP": "pipeline", "CP": "context"}.items()
    },
    "chunks": _setting("interleave"),
    "ZeRO": _setting("zero"),
    "micro": _setting("micro_batch_size"),
    "recompute": lambda row: "yes" if row["layout"]["recompute"] else "no",
    "GiB": lambda row: f"{row['memory_gib']:,.1f}",
    **_COMMON,
}
PROFILE: Columns = {
    "batch": lambda row: f"{row['global_batch_size']:,}",
    "micro": _setting("micro_batch_size"),
    **_COMMON,
    "efficiency": lambda row: _shown(".0%", row["efficiency"]),
    "peak GiB": lambda row: f"{row['peak_memory_gib']:.3g}",
    "compute": lambda row: f"{row['shares']['compute']:.0%}",
    "comm.": lambda row: f"{row['shares']['communication']:.0%}",
    "bubble": lambda row: f"{row['shares']['bubble']:.0%}",
    "credal": lambda row: _shown("+.1%", row["over_softmax"], 1),
    "losses": lambda row: _shown("+.1%", row["over_no_losses"], 1),
    "α₀": lambda row: _shown(".2%", row["alpha0_share"]),
}


def aligned(rows: list[list[str]], left: int = 0) -> str:
    """The first `left` columns are text. A short row's last cell is a remark, which runs on."""
    full = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(len(row[i]) for row in (rows if i < left else full)) for i in range(len(rows[0]))]
    lines = []
    for row in rows:
        texts = left if len(row) == len(widths) else len(row)
        cells = [(x.ljust if i < texts else x.rjust)(widths[i]) for i, x in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def plan_text(plan: Row, top: int) -> str:
    layouts, configured = plan["layouts"], plan["configured"]
    rows = [["", *PLAN]] + [[str(i), *_cells(PLAN, row)] for i, row in enumerate(layouts[:top], 1)]
    lines = [
        f"{plan['parameters']:,} parameters on {plan['gpus']:,} × {plan['machine']['name']}, with "
        f"{plan['usable_memory_gib']:,.1f} GiB to use on each. Layouts that fit: {len(layouts):,}.",
        "These are estimates. Memory and bytes sent in a step are those of the busiest GPU.\n",
        aligned(rows + ([["config", *_cells(PLAN, configured)]] if configured else []), 1),
        *(["The config's own layout does not fit."] if configured and not configured["fits"] else []),
        *plan["notes"],
    ]
    return "\n".join([*lines, "", plan["command"]])


def profile_text(report: Row) -> str:
    shown = {name: cell for name, cell in PROFILE.items() if name not in ("batch", "micro", "sent", "step s", "losses")}
    rows = [["series", "point", *shown]]
    for point in report["points"]:
        cells = _cells(shown, point) if point["status"] == "measured" else [f"{point['status']}: {point['reason']}"]
        rows.append([point["series"], point["label"] + " *" * point["oversubscribed"], *cells])
    return "\n".join([aligned(rows, 2), *report["notes"]])


def _cells(columns: Columns, row: Row) -> list[str]:
    return [cell(row) for cell in columns.values()]
