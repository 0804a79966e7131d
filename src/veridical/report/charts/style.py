"""Colours, fonts and legends shared by all charts."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from veridical.core.redaction import replace_unprintable

# The Okabe-Ito palette, which is distinguishable with colour-vision deficiency.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
TEXT_COLOR, MUTED_COLOR, FAILURE_COLOR = "#1d2430", "#8a93a3", "#b3261e"
GUIDE_LINE: dict[str, Any] = {"color": MUTED_COLOR, "linewidth": 1, "linestyle": "--", "zorder": 0}
LINE_STYLES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
WIDTH_INCHES = 4.8
MAX_LABEL_LENGTH = 34
RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "veridical",
    "text.parse_math": False,  # Labels may contain dollar signs.
    "text.usetex": False,
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "legend.frameon": False,
}


def get_model_color(model: str, models: Sequence[str]) -> str:
    """Return the colour of `model`, which depends only on its index in `models`."""
    return PALETTE[models.index(model) % len(PALETTE)] if model in models else TEXT_COLOR


def add_legend(axes: Axes) -> float:
    """Add a legend above `axes`, where it hides no data, and return its height in inches."""
    legend = axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    return 0.22 * len(legend.get_texts())


def make_legend_label(*parts: str) -> str:
    """Join `parts` after a space, since matplotlib omits a label that starts with "_"."""
    return " " + ", ".join(map(truncate_label, parts))


def truncate_label(label: str) -> str:
    """Remove unprintable characters, and elide the middle of a label over `MAX_LABEL_LENGTH`."""
    label = replace_unprintable(label, "")
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[:16]}…{label[-17:]}"
