"""Measured and expected figures, as tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations

from gputopo.interconnect import Interconnect
from gputopo.interconnect.expected import Expectation, expectation, expectation_for, under_low
from gputopo.prose import byte_size, counted, rate
from gputopo.reading.devices import Gpu, gpu_node
from gputopo.reading.measurement import (
    HOST_TESTS,
    Family,
    Measurement,
    Method,
    Status,
    Test,
    collective_name,
)
from gputopo.render.text import paragraph, sections, table

_MARKS = {"<": "below low", "*": "staged through the host", "!": "not judged"}


def measurements_text(machine: Interconnect) -> str:
    measurements = machine.reading.measurements
    if all(m.status in (Status.SKIPPED, Status.ERROR) for m in measurements):
        return "Nothing was measured." if measurements else ""
    tables = _MeasurementTables(machine)
    host, peer, collectives = ([m for m in measurements if m.family == family] for family in Family)
    host.sort(key=lambda m: (list(Test).index(m.test), m.concurrent, m.gpus))
    return sections(
        [
            *(tables.host(title, group) for title, group in _grouped(host, _host_title)),
            *(tables.peer(title, group) for title, group in _grouped(peer, _peer_title)),
            *(
                tables.collective(title, group)
                for title, group in _grouped(collectives, tables.set_title)
            ),
        ]
    )


def _grouped(
    measurements: Iterable[Measurement], title: Callable[[Measurement], str]
) -> Iterable[tuple[str, list[Measurement]]]:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[title(measurement)].append(measurement)
    return groups.items()


def _host_title(m: Measurement) -> str:
    if m.test not in HOST_TESTS:
        return "Latency of a load from host memory, measured microseconds"
    what = {Test.H2D: "Host to GPU", Test.D2H: "GPU to host"}.get(m.test, "Host and GPU, both ways")
    return f"{what}, {_unit(m)}"


def _peer_title(m: Measurement) -> str:
    return f"{_peer_subject(m)}, {'measured microseconds' if m.test == Test.LATENCY else _unit(m)}"


def _peer_subject(m: Measurement) -> str:
    access = ", access off" if m.peer_access_off else ""
    if m.test == Test.LATENCY and m.is_logged:
        what = "read" if m.issuer == m.gpus[1] else "transfer"
        return f"Latency of a {what} in {m.tool}{access}, row to column"
    if m.test == Test.LATENCY:
        return "Latency of a load by the column from the row"
    way = "both ways" if m.test == Test.P2P_BIDIR else "row to column"
    verb = "reads" if m.issuer == m.gpus[1] else "copies"
    return f"Peer {verb} by {m.method}{access}, {way}"


def _unit(m: Measurement) -> str:
    return f"GB/s in {m.tool}" if m.is_logged else "measured GB/s"


def _in_words(e: Expectation) -> str:
    high = f", high {rate(e.high)}" if e.is_range else ""
    return f"Typical {rate(e.typical)}, low {rate(e.low)}{high}"


class _MeasurementTables:
    def __init__(self, machine: Interconnect) -> None:
        self._machine = machine

    def host(self, title: str, group: Sequence[Measurement]) -> str:
        def column(m: Measurement) -> str:
            return "pageable" if m.pinned is False else str(m.method)

        columns = list(dict.fromkeys(map(column, group)))
        rows = [["", *columns, "typical", "low"]]
        for name, row in _grouped(
            group, lambda m: "at once" if m.concurrent else gpu_node(m.gpus[0])
        ):
            by_column = {column(m): m for m in row}
            figures = (self._figure(by_column.get(each)) for each in columns)
            rows.append([name, *figures, *self._expected(row[0])])
        if all(row[-1] == "-" for row in rows[1:]):
            rows = [row[:-2] for row in rows]
        return self._titled(title, rows, group)

    def peer(self, title: str, group: Sequence[Measurement]) -> str:
        if all(m.method == Method.KERNEL and m.peer_access is False for m in group):
            return paragraph(f"{_peer_subject(group[0])}: skipped, with no peer access.", "")
        indices = sorted({index for m in group for index in m.gpus})
        by_pair = {m.gpus: m for m in group}
        by_pair |= {m.gpus[::-1]: m for m in group if m.test == Test.P2P_BIDIR}
        rows = [
            [gpu_node(a), *(self._figure(by_pair.get((a, b))) for b in indices)] for a in indices
        ]
        expected = {
            paragraph(f"{_in_words(e)}: {e.basis}.", ""): None
            for m in group
            if m.status == Status.OK and (e := expectation_for(self._machine, m))
        }
        return "\n".join(
            [self._titled(title, [["", *map(gpu_node, indices)], *rows], group), *expected]
        )

    def set_title(self, m: Measurement) -> str:
        gpus = ",".join(map(str, m.gpus))
        name = collective_name(m.test).capitalize()
        if self._machine.reading.host_count > 1:
            where = f"{len(m.gpus)} GPUs on {self._machine.reading.host_count} hosts"
            return f"{name} over {where}, {_unit(m)}"
        return f"{name} over GPUs {gpus}{' without NVLS' if m.nvls_off else ''}, {_unit(m)}"

    def collective(self, title: str, group: Sequence[Measurement]) -> str:
        rows = [["size", "microseconds", "algbw", "busbw", "typical", "low", "data"]]
        for m in sorted(group, key=lambda m: m.size_bytes or 0):
            algbw = rate(m.algbw_gb_per_s) if m.algbw_gb_per_s else "-"
            sums = "verified" if m.verified else "-"
            size, time = (
                byte_size(m.size_bytes or 0),
                f"{1e6 * m.seconds:,.1f}" if m.seconds else "-",
            )
            rows.append([size, time, algbw, self._figure(m), *self._expected(m), sums])
        peaks = [m.estimated_peak_gb_per_s for m in group if m.estimated_peak_gb_per_s]
        estimate = [f"Peak busbw, estimated from two sizes: {rate(peak)}." for peak in peaks[-1:]]
        return "\n".join([self._titled(title, rows, group), *estimate])

    def _expected(self, m: Measurement) -> list[str]:
        expected = expectation_for(self._machine, m)
        return [rate(expected.typical), rate(expected.low)] if expected else ["-", "-"]

    def _figure(self, m: Measurement | None) -> str:
        if m is None or m.status != Status.OK:
            return str(m.status) if m else "-"
        if m.test == Test.LATENCY:
            return f"{1e6 * (m.seconds or 0):.2f}"
        is_low = (m.is_judged or not m.is_logged) and under_low(self._machine, m)
        applies = (is_low, m.peer_access is False, m.caveat)
        return rate(m.gb_per_s) + "".join(k for k, on in zip(_MARKS, applies, strict=True) if on)

    def _titled(self, title: str, rows: list[list[str]], group: Sequence[Measurement]) -> str:
        sizes = {
            m.size_bytes
            for m in group
            if m.status == Status.OK
            and not (m.test == Test.LATENCY or m.is_collective)
            and m.size_bytes
        }
        if sizes:
            title += f" at {' or '.join(byte_size(size or 0) for size in sorted(sizes, key=str))}"
        body = table(rows, right_aligned=True)
        key = "  ".join(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in body)
        return "\n".join(filter(None, [paragraph(title, ""), body, key]))


def expected_paths(machine: Interconnect) -> Iterator[tuple[Test, str, Expectation]]:
    """Each distinct expectation, with its test and a short name for the path."""
    pairs = {
        (link.label, link.gb_per_s, link.peer_access, a.name, b.name): (a, b)
        for a, b in combinations(machine.gpus, 2)
        if (link := machine.reading.between(a, b))
    }
    paths: list[tuple[Test, str, tuple[Gpu, ...]]] = [
        (Test.P2P, key[0] or "", pair) for key, pair in pairs.items()
    ]
    for test in (Test.H2D, Test.D2H):
        paths += [(test, "", (gpu,)) for gpu in machine.gpus]
    found = [(test, name, expectation(machine, test, gpus)) for test, name, gpus in paths]
    whole = expectation(machine, Test.ALLREDUCE, machine.reading.allocated)
    found.append((Test.ALLREDUCE, counted(len(machine.reading.allocated), "GPU"), whole))
    return ((test, name, e) for test, name, e in dict.fromkeys(found) if e)


def expectations_text(machine: Interconnect) -> str:
    paths = list(expected_paths(machine))
    if not paths:
        return paragraph("Expected bandwidth: unknown. Name the GPUs with --model.", "")
    rows = [
        [f"{test} {name}", *map(rate, (e.low, e.typical, e.high, e.nominal))]
        for test, name, e in paths
    ]
    heading = ["Expected GB/s", "low", "typical", "high", "nominal"]
    header, *lines = table([heading, *rows], right_aligned=True).split("\n")
    explained = (
        paragraph(e.basis, " " * (len(line) + 2))[len(line) :]
        for line, (_, _, e) in zip(lines, paths, strict=True)
    )
    return "\n".join([header, *map(str.__add__, lines, explained)])
