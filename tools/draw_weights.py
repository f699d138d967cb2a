"""Draw the README's picture: one query's weights, when its scores are high and when they are all 6 lower.

python tools/draw_weights.py docs/weights.png
"""

import sys

import torch
from matplotlib.figure import Figure

from credal_megatron import reference_attention

SCORES = torch.tensor([1.0, 2.0, 5.0, 1.5, 3.5, 0.5])
CASES = {"Strong evidence": SCORES, "The same scores, each 6 lower": SCORES - 6}

if __name__ == "__main__":
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    keys = torch.arange(1, len(SCORES) + 1)
    for axes, (title, scores) in zip(figure.subplots(1, 2, sharey=True), CASES.items(), strict=True):
        k = scores.view(1, 1, -1, 1)
        made = reference_attention(torch.ones(1, 1, 1, 1), k, k, return_weights=True)
        vacuity, weights, lower, upper = (x.flatten() for x in (made.vacuity, *made[3:]))
        axes.bar(keys - 0.2, scores.softmax(0), 0.38, color="#b5b5b5", label="softmax weight")
        axes.bar(keys + 0.2, weights, 0.38, color="#2a6fb0", label="credal weight")
        axes.vlines(keys + 0.2, lower, upper, color="#d9730d", linewidth=2, label="credal interval")
        axes.set(title=f"{title}: vacuity {vacuity.item():.2f}", xlabel="key", ylim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("weight")
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(sys.argv[1], dpi=110)
