"""Reads the output of the CUDA sample p2pBandwidthLatencyTest."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gputopo.reading import limits
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Measurement, Method, Status, Test
from gputopo.sources.text.fragment import Fragment, logged_gpu, peer_links, runs
from gputopo.sources.text.tables import table_after

_TOOL = "p2pBandwidthLatencyTest"
_AGAIN = f"Give the whole output of {_TOOL}."
_BANNER = re.compile(r"GPU Bandwidth Latency Test\]", re.I)
_DEVICE = re.compile(
    r"Device: +([0-9]{1,4}), ([^,\n]{1,96}), pciBusID: *([0-9a-f]{1,2}), "
    r"pciDeviceID: *([0-9a-f]{1,2}), pciDomainID: *([0-9a-f]{1,8})",
    re.I,
)
_ACCESS = re.compile(r"Device=([0-9]{1,4}) CAN(NOT)? Access Peer Device=([0-9]{1,4})\s", re.I)
_CONNECTIVITY = re.compile(r"P2P Connectivity Matrix", re.I)
_TITLE = re.compile(
    r"(?P<both>Bidirectional )?P2P=(?P<access>Enabled|Disabled) (?P<what>Bandwidth|Latency) "
    r"(?:\(P2P (?P<way>Writes|Reads)\) )?Matrix",
    re.I,
)
_ELEMENTS = re.compile(r"--numElems=([1-9][0-9]{0,11})", re.I)
_INDEX = r"[0-9]{1,4}"

_Direction = tuple[int, int]


def read(text: str) -> Iterator[Fragment]:
    if not _TITLE.search(text) and not _BANNER.search(text):
        return
    # Only an echoed command gives the size. The default is enough to fill any link.
    size = min((4 * int(count) for count in _ELEMENTS.findall(text)), default=None)
    for start, end in runs(text, _BANNER):
        yield _fragment(text, start, end, size)


def _fragment(text: str, start: int, end: int, size: int | None) -> Fragment:
    gpus = {
        int(index): logged_gpu(int(index), name, f"{domain}:{bus:0>2}:{device:0>2}")
        for index, name, bus, device, domain in _DEVICE.findall(text, start, end)
    }
    access = {(int(a), int(b)): not no for a, no, b in _ACCESS.findall(text, start, end)}
    for title in _CONNECTIVITY.finditer(text, start, end):
        access |= {pair: cell == "1" for pair, cell in _cells(title, "[01]").items()}
    measurements: list[Measurement] = []
    indices = {index for pair in access for index in pair}
    for title in _TITLE.finditer(text, start, end):
        cells = _cells(title, r"[0-9]{1,9}\.[0-9]{2}")
        indices |= {index for index, _ in cells}
        measurements += _measurements(title, cells, access, size)
    gpus |= {index: Gpu(index=index) for index in indices - gpus.keys()}
    limits.check_device_count(len(gpus))
    if not any(m.is_standard_test for m in measurements):
        measurements = [
            replace(m, stands_for_one_way=m.test == Test.P2P_BIDIR) for m in measurements
        ]
    has_figures = any(m.is_standard_test for m in measurements)
    no_figures = f"The log has no P2P=Enabled bandwidth between two GPUs. {_AGAIN}"
    return Fragment(
        gpus=tuple(gpus.values()),
        links=peer_links(access),
        measurements=tuple(measurements),
        unjudged=() if has_figures else (no_figures,),
        numbered_by=_TOOL,
    )


def _cells(title: re.Match[str], cell: str) -> dict[_Direction, str]:
    table = table_after(title, _INDEX, cell, _AGAIN)
    indices = [int(column) for column in table.columns]
    return {
        (a, b): value
        for a, row in zip(indices, table.rows, strict=True)
        for b, value in zip(indices, row, strict=True)
    }


def _measurements(
    title: re.Match[str],
    cells: Mapping[_Direction, str],
    access: Mapping[_Direction, bool],
    size: int | None,
) -> Iterator[Measurement]:
    is_latency = title["what"].lower() == "latency"
    is_off = title["access"].lower() == "disabled"
    is_read = (title["way"] or "").lower() == "reads"
    for (row, column), cell in cells.items():
        # The diagonal is a copy inside one GPU.
        if row == column or (title["both"] and row > column):
            continue
        yield Measurement(
            test=Test.LATENCY if is_latency else Test.P2P_BIDIR if title["both"] else Test.P2P,
            gpus=(column, row) if is_read else (row, column),
            size_bytes=None if is_latency else size,
            method=Method.ENGINE,
            issuer=row,
            peer_access_off=is_off,
            status=Status.OK,
            gb_per_s=None if is_latency else float(cell),
            seconds=float(cell) / 1e6 if is_latency else None,
            # Without access, "Enabled" falls back to host memory and does not say so.
            peer_access=False if is_off else access.get((row, column)),
            tool=_TOOL,
        )
