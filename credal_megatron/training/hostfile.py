"""Several nodes, as DeepSpeed's launcher sees them. Its own reader would take seconds to import."""

import re
from pathlib import Path

from ..errors import ConfigError


def read_hostfile(path: Path) -> dict[str, int]:
    """Each node's slots, in order."""
    if not path.is_file():
        raise ConfigError(f"--hostfile {path} is not a file")
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, ValueError):
        lines = []
    nodes = [re.match(r"(\S+)\s+slots=(\d{1,7})\b", line) for line in lines if line and not line.startswith("#")]
    slots = {node[1]: int(node[2]) for node in nodes if node}
    if not slots or len(slots) < len(nodes) or 0 in slots.values():
        raise ConfigError(f"cannot read --hostfile {path}: give each node once, on a line such as 'node-1 slots=8'")
    return slots


def assign_ranks(slots: dict[str, int], world_size: int) -> dict[str, int]:
    """The rank count of each node that is used. Each node is filled before the next."""
    rank_counts = {}
    for host, slot_count in slots.items():
        if rank_count := min(slot_count, world_size):
            rank_counts[host], world_size = rank_count, world_size - rank_count
    return rank_counts
