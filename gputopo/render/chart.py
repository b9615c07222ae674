"""The collectives' speed against message size, as SVG."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gputopo.interconnect.expected import Expectation, expectation
from gputopo.interconnect.routes import Routes
from gputopo.prose import byte_size, counted
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Measurement, Status, Test, collective_name
from gputopo.render.text import printable
from gputopo.workload.job import Candidate

_SIZES = [4**power for power in range(5, 17)]
_LARGEST_SMALL_BYTES = 4 * 2**20
_RATE, _LONGEST_LABEL = "Bus bandwidth, GB/s", 40
_GREY, _MARKERS = "#616e7c", "os^Dv<"

Curves = Mapping[str, Sequence[Measurement]]


def collectives_chart(machine: Routes, gpus: Sequence[Gpu], as_sold: Routes | None) -> str | None:
    """The set's expected all-reduce, and every measured collective. None if there is neither.

    `as_sold` is a machine that has the links which this set lacks.
    """
    curve = _curve(machine, gpus)
    series = defaultdict(list)
    for m in sorted(machine.reading.measurements, key=lambda m: m.size_bytes or 0):
        if m.is_collective and m.status == Status.OK and m.size_bytes:
            name = f"{counted(len(m.gpus), 'GPU')}, {collective_name(m.test)}"
            series[f"Measured, {name}{' without NVLS' if m.nvls_off else ''}"].append(m)
    if not curve and not series:
        return None
    has_small = any(_is_small(sweep[0]) for sweep in series.values())
    figure = Figure(figsize=(9, 6.4 if has_small else 3.4), layout="constrained")
    rates, *times = figure.subplots(2 if has_small else 1, squeeze=False).flat
    label = f"Expected for {counted(len(gpus), 'GPU')}, all-reduce"
    if whole := as_sold and _curve(as_sold, as_sold.gpus):
        typical = [e.typical for e in whole.values()]
        rates.plot(list(whole), typical, "-.", color="#1a7f4b", label="Expected with all links")
        label = "Expected with these links"
    _plot_rates(rates, curve, series, label)
    rates.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    for axes in times:
        _plot_times(axes, curve, series)
    return _svg(figure)


def comparison_chart(candidates: Sequence[Candidate]) -> str | None:
    """Each machine's expected all-reduce. None if no machine has one."""
    curves = [(c.name, curve) for c in candidates if (curve := _curve(c.machine, c.gpus))]
    if not curves:
        return None
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    rates, times = figure.subplots(2)
    small = [size for size in _SIZES if size <= _LARGEST_SMALL_BYTES]
    for (name, curve), marker in zip(curves, cycle(_MARKERS)):
        (line,) = rates.plot(
            _SIZES, [e.typical for e in curve.values()], marker=marker, markersize=4
        )
        # A label that starts with an underscore is hidden, and dollar signs start a formula.
        line.set_label(" " + printable(name)[-_LONGEST_LABEL:].replace("$", r"\$"))
        if curve[_SIZES[-1]].is_range:
            low, high = [e.low for e in curve.values()], [e.high for e in curve.values()]
            rates.fill_between(_SIZES, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        microseconds = [1e6 * (curve[size].seconds or 0) for size in small]
        times.plot(small, microseconds, color=line.get_color(), marker=marker, markersize=4)
    for axes, quantity, ticks in ((rates, _RATE, _SIZES[::2]), (times, "Microseconds", small)):
        axes.set_ylim(bottom=0)
        _decorate(axes, quantity, ticks)
    rates.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return _svg(figure)


def _curve(machine: Routes, gpus: Sequence[Gpu]) -> dict[int, Expectation]:
    return {size: e for size in _SIZES if (e := expectation(machine, Test.ALLREDUCE, gpus, size))}


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gputopo"}):
        figure.savefig(
            file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return re.sub(r"\A.*?(?=<svg)", "", file.getvalue(), flags=re.DOTALL)


def _is_small(m: Measurement) -> bool:
    return bool(m.seconds) and (m.size_bytes or 0) <= _LARGEST_SMALL_BYTES


def _plot_rates(axes: Axes, curve: Mapping[int, Expectation], series: Curves, label: str) -> None:
    if curve:
        typical, low = [e.typical for e in curve.values()], [e.low for e in curve.values()]
        axes.plot(list(curve), typical, "--", color=_GREY, label=f"{label}: typical")
        axes.plot(list(curve), low, ":", color="#b42318", label=f"{label}: low")
        if curve[_SIZES[-1]].is_range:
            high = [e.high for e in curve.values()]
            axes.plot(list(curve), high, ":", color=_GREY, label=f"{label}: high")
    for (name, sweep), marker in zip(series.items(), cycle(_MARKERS)):
        sizes, rates = [m.size_bytes or 0 for m in sweep], [m.gb_per_s or 0 for m in sweep]
        axes.plot(sizes, rates, marker=marker, markersize=4, label=name)
    axes.set_ylim(bottom=0)
    _decorate(axes, _RATE, _SIZES[::2])


def _plot_times(axes: Axes, curve: Mapping[int, Expectation], series: Curves) -> None:
    """Small messages wait on latency, which a rate hides."""
    sizes = [size for size in _SIZES if size <= _LARGEST_SMALL_BYTES]
    if curve:
        axes.plot(sizes, [1e6 * (curve[size].seconds or 0) for size in sizes], "--", color=_GREY)
    for sweep, marker in zip(series.values(), cycle(_MARKERS)):
        small = list(filter(_is_small, sweep))
        times = [1e6 * (m.seconds or 0) for m in small]
        axes.plot([m.size_bytes or 0 for m in small], times, marker=marker, markersize=4)
    axes.set_ylim(bottom=0)
    _decorate(axes, "Microseconds", sizes)


def _decorate(axes: Axes, quantity: str, ticks: Sequence[int]) -> None:
    axes.set(xlabel="Message size", ylabel=quantity, xscale="log")
    axes.set_xticks(ticks, map(byte_size, ticks))
    axes.minorticks_off()
    axes.grid(color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
