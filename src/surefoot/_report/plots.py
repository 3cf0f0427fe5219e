"""The steps before an incident: the loss, gradient norm and learning rate, and the norms of each layer."""

import io
import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from surefoot._extras import needs_extra
from surefoot._incidents import Incident
from surefoot._records.history import Series
from surefoot._records.text import printable

with needs_extra("report"):
    import matplotlib.style
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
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
_MAX_NAME, _USUAL_STEPS = 44, 20
_MARKS = {"not finite": "#1c2330", "zero, or no gradient": "#b9bfc9"}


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
        return _as_svg(figure)


def plot_layers(incident: Incident) -> bytes | None:
    """Return an SVG of each layer's norms against steps, as multiples of their usual values. None without them."""
    history = incident.layers
    if history is None or not history.layers or len(history.steps) < 2:
        return None
    onset = bisect_left(history.steps, incident.step if incident.onset is None else incident.onset)
    # The steps lie closer together in trouble, so the usual value is taken from before it, if there are any.
    usual = slice(max(onset - _USUAL_STEPS, 0), onset if onset >= 3 else len(history.steps) // 2)
    with matplotlib.style.context(["default", _STYLE, {"axes.grid": False, "text.parse_math": False}]):
        figure = Figure(figsize=(10.5, 1.5 + 0.15 * max(len(history.layers), 6)), layout="constrained")
        gradients, weights = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        marks = _draw_norms(gradients, history.grad_norms, usual, "Gradient norm by layer", least_factor=10)
        marks |= _draw_norms(weights, history.weight_norms, usual, "Weight norm by layer", least_factor=1.2)
        legend: list[Artist] = [Patch(color=color, label=label) for label, color in _MARKS.items() if label in marks]
        for axes, count in ((gradients, 7), (weights, 5)):
            columns = np.unique(np.linspace(0, len(history.steps) - 1, count).round().astype(int))
            axes.set_xticks(columns, [str(history.steps[column]) for column in columns])
            axes.set_xlabel("step (unevenly spaced)")
            if incident.onset is not None and incident.onset < incident.step:
                label = f"began at step {incident.onset}"
                line = axes.axvline(onset - 0.5, color=_AMBER, linewidth=1, linestyle="--", label=label)
                legend += [line] * (axes is gradients)
        _label_layers(gradients, history.layers, incident.root_cause.names[:1] if incident.root_cause else ())
        if legend:
            figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
        return _as_svg(figure)


def _draw_norms(axes: Axes, table: Sequence[Series], usual: slice, title: str, least_factor: float) -> set[str]:
    """Draw the norms, and return the labels of the marks that were needed."""
    missing = np.array([[not value for value in series] for series in table])
    norms = np.array([[value or math.nan for value in series] for series in table])
    with np.errstate(all="ignore"):
        logs = np.ma.masked_invalid(np.log10(norms))
    # A layer that had no gradient in the usual steps is compared with all of its own values.
    medians = np.ma.median(logs[:, usual], axis=1).filled(np.ma.median(logs, axis=1).filled(0.0))
    ratios = logs - medians[:, None]
    limit = float(np.clip(np.abs(ratios).filled(0.0).max(), math.log10(least_factor), 2))
    image = axes.imshow(ratios, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    marks = np.ma.array(missing.astype(int), mask=~np.ma.getmaskarray(logs))
    colors = ListedColormap(list(_MARKS.values()))
    axes.imshow(marks, cmap=colors, vmin=0, vmax=1, aspect="auto", interpolation="none")
    bar = axes.figure.colorbar(image, ax=axes, pad=0.015, aspect=30)
    bar.set_ticks([-limit, 0, limit], labels=[f"{10**-limit:.2g}x", "usual", f"{10**limit:.3g}x"])
    axes.set_title(title)
    return {list(_MARKS)[mark] for mark in set(marks.compressed())}


def _label_layers(axes: Axes, layers: Sequence[str], blamed: Sequence[str]) -> None:
    names = [printable(layer or "model") for layer in layers]
    axes.set_yticks(range(len(layers)), [n if len(n) <= _MAX_NAME else f"...{n[-_MAX_NAME:]}" for n in names])
    holders = [layer for layer in layers for name in blamed if f"{name}.".startswith(f"{layer}.")]
    for layer, label in zip(layers, axes.get_yticklabels(), strict=True):
        if layer == max(holders, key=len, default=None) or any(layer.startswith(f"{name}.") for name in blamed):
            label.set(color=_RED, fontweight="bold")


def _as_svg(figure: Figure) -> bytes:
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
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
