"""The loss, gradient norm and learning rate leading up to an incident."""

import io
import math
from collections.abc import Sequence

from surefoot._extras import needs_extra
from surefoot._incidents import Incident

with needs_extra("report"):
    import matplotlib.style
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}
_BLUE, _RED, _AMBER, _GREY = "#2563a8", "#c2312b", "#b7791f", "#667080"
_STYLE = {
    "axes.edgecolor": "#c9ced6",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.labelcolor": _GREY,
    "font.size": 8.5,
    "grid.color": "#eceef2",
    "svg.fonttype": "none",
    "svg.hashsalt": "surefoot",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}
# Matplotlib's axes overflow on the way to float64's limit, so larger values are marked like infinities.
_LARGEST = 1e100


def plot_history(incident: Incident, earlier: Sequence[Incident] = ()) -> bytes | None:
    """Return an SVG of the incident's history, or None if it has none.

    Of the `earlier` incidents, the rollbacks that happened within that history are shown too.
    """
    fields = [name for name in _TITLES if any(getattr(r, name) is not None for r in incident.history)]
    if not fields:
        return None
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(10.5, 2.5))
        figure.subplots_adjust(left=0.055, right=0.99, bottom=0.26, top=0.89, wspace=0.27)
        legend: dict[str, Artist] = {}
        for axes, name in zip(figure.subplots(1, len(fields), squeeze=False)[0], fields, strict=True):
            _draw_curve(axes, incident, name)
            _draw_events(axes, incident, earlier)
            legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(handles=list(legend.values()), loc="lower center", ncols=len(legend), frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Creator": None, "Date": None})
    return svg.getvalue()


def _draw_curve(axes: Axes, incident: Incident, name: str) -> None:
    seen = [(r.step, value) for r in incident.history if (value := getattr(r, name)) is not None]
    steps = [step for step, _ in seen]
    values = [value if abs(value) < _LARGEST else math.nan for _, value in seen]
    # Dots show what a line cannot: a value with no finite neighbour, and the height of a last, upright jump.
    dotted = None if len(steps) <= 40 else [-1]
    axes.plot(steps, values, ".-", color=_BLUE, linewidth=1.2, markevery=dotted, zorder=3)
    if bad := [step for step, value in zip(steps, values, strict=True) if math.isnan(value)]:
        top = axes.get_xaxis_transform()
        axes.plot(bad, [0.96] * len(bad), "x", color=_RED, transform=top, label="not finite")
    finite = [value for value in values if not math.isnan(value)]
    if finite and min(finite) > 0 and max(finite) > 100 * min(finite):
        axes.set_yscale("log")
    axes.set(title=_TITLES[name], xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _draw_events(axes: Axes, incident: Incident, earlier: Sequence[Incident]) -> None:
    axes.axvline(incident.step, color=_RED, linewidth=0.9, label=f"{incident.kind} at step {incident.step}")
    if incident.onset is not None and incident.onset < incident.step:
        label = f"began at step {incident.onset}"
        axes.axvline(incident.onset, color=_AMBER, linewidth=1, linestyle="--", label=label)
    if incident.restored_step is not None:
        label = f"rolled back to step {incident.restored_step}"
        axes.axvspan(incident.restored_step, incident.step, color=_AMBER, alpha=0.14, linewidth=0, label=label)
    for other in earlier:
        if other.restored_step is not None and _happened_within(other, incident):
            start = max(other.restored_step, incident.history[0].step)
            axes.axvspan(start, other.step, color=_GREY, alpha=0.14, linewidth=0, label="earlier rollback")


def _happened_within(other: Incident, incident: Incident) -> bool:
    """A folder may hold several runs, so the readings must agree too: as text, since NaN equals nothing."""
    return bool(other.history) and repr(other.history[-1]) in map(repr, incident.history)
