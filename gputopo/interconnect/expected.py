"""The bandwidth to expect of a link or a set, derived from its links and their generation."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

from msgspec.structs import replace

from gputopo.errors import UsageError, is_number_between, shown
from gputopo.hardware.catalogue import Wiring, model_of
from gputopo.hardware.speeds import Band, Speeds, speeds
from gputopo.interconnect import curves
from gputopo.interconnect.copies import Peak, host_copy, peer_copy
from gputopo.interconnect.nics import network_of
from gputopo.interconnect.nominal import usual_machine
from gputopo.interconnect.paths import ASSUMED, CollectivePath, path_of
from gputopo.interconnect.pcie import slowest_pcie_limit
from gputopo.interconnect.routes import Routes
from gputopo.reading import Reading
from gputopo.reading.base import Record
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import (
    COPY_TESTS,
    HOST_TESTS,
    PEER_TESTS,
    Family,
    Measurement,
    Test,
    bus_bytes,
)
from gputopo.reading.network import Network

_LOGGED_ROUNDING = 0.005
_LARGEST_BYTES = 16 * 2**30  # where published curves end, and have levelled off
_SMALLEST_DEFAULT_BYTES = 32 * 2**20  # of the tools whose logs give no size
_A_RANGE = "; hosts differ, so this is a range"


class Expectation(Record, frozen=True, kw_only=True):
    """What a healthy machine gives, in GB/s.

    A copy's rate is for one direction, a `-bidir` test's is for both summed, and a collective's is
    its bus bandwidth.

    Attributes:
        typical: What most healthy machines reach.
        low: Under this rate, something is wrong.
        high: The fastest healthy machines come close to this rate.
        is_range: Whether healthy hosts differ so much that only `low` to `high` can be relied on.
        nominal: The links' rate after encoding.
        seconds: The typical time of one transfer, if a size was given.
        basis: Which links were used, and what was assumed.
    """

    low: float
    typical: float
    high: float = math.inf
    nominal: float
    seconds: float | None
    basis: str
    is_range: bool = False


def expectation(
    routes: Routes,
    test: Test,
    gpus: Sequence[Gpu],
    size: float | None = None,
    peer_access: bool | None = None,
    hosts: int = 1,
    network: Network | None = None,
) -> Expectation | None:
    """For several GPUs, a copy test gives the slowest GPU or pair. None where it is unknown."""
    if size is not None and not is_number_between(size, 1, 2**60):
        raise UsageError(f"The size is {shown(size)}. Give a number of bytes from 1 to 2**60.")
    if test not in COPY_TESTS:
        path = path_of(routes, test, tuple(gpus), hosts, network)
        return path and along(path, size, speeds())
    peaks: list[Peak | None] = []
    if test in HOST_TESTS:
        peaks = [host_copy(routes, gpu, test) for gpu in gpus]
    elif test in PEER_TESTS:
        peaks = [peer_copy(routes, a, b, test, peer_access) for a, b in combinations(gpus, 2)]
    known = [peak for peak in peaks if peak]
    return _slowest_copy(known, test, size) if known and len(known) == len(peaks) else None


def along(path: CollectivePath, size: float | None, constants: Speeds) -> Expectation:
    """For a collective. Without a size, the rates are those of a very large one."""
    counted = float(size or _LARGEST_BYTES)
    seconds = curves.seconds(path, counted, constants)
    low, typical, high = (bus_bytes(path.test, counted, path.ranks) / 1e9 / s for s in seconds)
    basis, is_range = path.inside.description, path.is_range
    if curves.fastest(path, counted, constants).uses_nvls:
        basis += ", with reduction in the switch (NVLS)"
    if path.between:
        basis = f"{path.between.description}, and {basis}"
    return Expectation(
        low=low,
        typical=typical,
        high=high,
        nominal=curves.nominal(path),
        seconds=None if size is None else seconds.typical,
        basis=basis + _A_RANGE if is_range else basis,
        is_range=is_range,
    )


def _slowest_copy(peaks: Sequence[Peak], test: Test, size: float | None) -> Expectation:
    slowest = min(peaks, key=lambda peak: peak.rates.typical)
    rates, seconds = slowest.rates._replace(low=min(peak.rates.low for peak in peaks)), None
    if size is not None:
        gigabytes = size / 1e9 * (2 if test in (Test.HOST_BIDIR, Test.P2P_BIDIR) else 1)
        costs = zip(speeds().copies.overhead_us, rates, strict=True)
        times = Band(*(overhead / 1e6 + gigabytes / rate for overhead, rate in costs))
        rates, seconds = Band(*(gigabytes / time for time in times)), times.typical
    return Expectation(
        **rates._asdict(),
        nominal=slowest.nominal,
        seconds=seconds,
        basis=slowest.basis + _A_RANGE if slowest.is_range else slowest.basis,
        is_range=slowest.is_range,
    )


@lru_cache(maxsize=256)  # finding the defects and wording them both ask about each measurement
def expectation_for(routes: Routes, m: Measurement) -> Expectation | None:
    """None also where links alone do not set the figure: for pageable or concurrent copies."""
    if m.pinned is False or m.concurrent or (m.is_logged and m.size_bytes == 0):
        return None
    if routes.reading.host_count > 1:
        return across_hosts(routes.reading, m, network_of(routes.reading))
    gpus = [routes.reading.gpus_by_index[index] for index in m.gpus]
    peer_access = False if m.peer_access_off else m.peer_access
    expected = expectation(routes, m.test, gpus, m.size_bytes or None, peer_access)
    if expected and m.size_bytes is None and m.test in PEER_TESTS:
        small = expectation(routes, m.test, gpus, _SMALLEST_DEFAULT_BYTES, peer_access)
        return replace(expected, low=(small or expected).low)
    return expected


def across_hosts(
    reading: Reading, m: Measurement, network: Network | None, fills_racks: bool = True
) -> Expectation | None:
    """For a row of a log that spans hosts, each of which is taken to be wired as usual."""
    names, hosts = {gpu.name for gpu in reading.gpus}, reading.host_count
    if len(names) > 1 or len(m.gpus) % hosts or not m.is_collective:
        return None
    name = names.pop()
    host = usual_machine(name, len(m.gpus) // hosts, None if model_of(name).form else Wiring.PCIE)
    path = path_of(host, m.test, host.gpus, hosts, network, fills_racks) if host else None
    if path is None:
        return None
    if path.gpu_count > 1:
        inside = path.inside._replace(description=path.inside.description + ASSUMED)
        path = path._replace(inside=inside)
    return along(path, m.size_bytes, speeds())


def falls_short(routes: Routes, m: Measurement) -> Expectation | None:
    """The expectation, if this is a figure that verdicts rest on and it is under `low`."""
    return under_low(routes, m) if m.is_judged else None


def doubtful_under(routes: Routes, m: Measurement) -> float:
    """The rate under which a transfer over PCIe is far from typical, even if it is not `low`."""
    expected = expectation_for(routes, m) if m.is_judged else None
    if expected is None or routes.reading.host_count > 1:
        return 0
    limit = slowest_pcie_limit(routes, [routes.reading.gpus_by_index[index] for index in m.gpus])
    is_host_copy = m.family == Family.HOST
    if limit is None or not (is_host_copy or expected.is_range):
        return 0
    margins = speeds().margins
    if limit.is_assumed:
        return 0 if is_host_copy else margins.doubtful_in_assumed_slots * expected.typical
    # A slower hop that a virtual machine may hide is no reason to say nothing.
    seen = 1 if routes.reading.virtualized else limit.least_nominal / limit.nominal
    return margins.doubtful_in_known_slots * seen * expected.typical


def under_low(routes: Routes, m: Measurement) -> Expectation | None:
    expected = expectation_for(routes, m)
    figure = (m.gb_per_s or 0) + (_LOGGED_ROUNDING if m.is_logged else 0)
    return expected if expected and figure < expected.low else None
