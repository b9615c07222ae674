"""How long a collective takes on a path, at each size.

Each algorithm pays a fixed cost for its steps, and then moves its bytes in a pipeline. NCCL picks
the fastest one, so that gives the typical time. The slowest healthy time is that of a ring, which
NCCL can always fall back to, with a margin.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gputopo.hardware.speeds import Band, Speeds
from gputopo.interconnect.paths import PCIE_MEDIA, Between, CollectivePath
from gputopo.reading.measurement import RING_TESTS, Test, bus_bytes

_FEWEST_GPUS_HELPED_BY_NVLS = 5
_MOST_GPUS_THAT_SHARE_NVLS_WORK = 8
_STEPS_OF_AN_EXCHANGE = 2
_TESTS_WITHOUT_A_LOCAL_PART = (Test.SENDRECV, Test.BROADCAST, Test.REDUCE)


class Leg(NamedTuple):
    """The links inside the hosts, or the NICs between them."""

    seconds_per_gb: float = 0  # of the message
    ramp_us: float = 0

    def seconds(self, size: float) -> float:
        """A pipeline with the best size of chunk takes 2 * sqrt(ramp * busy) to fill."""
        busy = self.seconds_per_gb * size / 1e9
        return busy + 2 * math.sqrt(self.ramp_us / 1e6 * busy)


class Algorithm(NamedTuple):
    fixed_us: float
    inside: Leg
    between: Leg = Leg()
    uses_nvls: bool = False

    def seconds(self, size: float) -> float:
        return self.fixed_us / 1e6 + max(self.inside.seconds(size), self.between.seconds(size))


def fastest(path: CollectivePath, size: float, speeds: Speeds) -> Algorithm:
    return min(_algorithms(path, speeds), key=lambda algorithm: algorithm.seconds(size))


def seconds(path: CollectivePath, size: float, speeds: Speeds) -> Band:
    """The times at the low, typical and high rates."""
    return Band(
        low=_longest(path, size, speeds),
        typical=fastest(path, size, speeds).seconds(size),
        high=_shortest(path, size, speeds),
    )


def nominal(path: CollectivePath) -> float:
    """The bus bandwidth of a ring, or an exchange, that ran at the line rate."""
    inside = path.inside.gb_per_s / (_share_inside(path) or 1)
    if path.between is None:
        return inside
    between = path.between
    return min(inside, _nic_rate(path, between, min(between.gb_per_s, between.pcie_gb_per_s)))


def _algorithms(path: CollectivePath, speeds: Speeds) -> Iterator[Algorithm]:
    """The first is the one that every healthy machine can use."""
    if path.test not in RING_TESTS:
        yield _exchange(path, speeds)
        return
    yield (ring := _ring(path, speeds))
    if path.test != Test.ALLREDUCE:
        return
    nvls = _nvls(path, speeds)
    if path.between:
        yield _tree(path, path.between, nvls or ring, speeds)
    elif nvls:
        yield nvls


def _ring(path: CollectivePath, speeds: Speeds) -> Algorithm:
    link, network = speeds.links[path.inside.medium], speeds.network
    laps = 2 if path.test == Test.ALLREDUCE else 1
    sent = bus_bytes(path.test, 1, path.ranks)
    inside = sent * _share_inside(path) / (link.share * path.inside.gb_per_s)
    inside += _kept(path) / link.local_gb_per_s
    fixed_us = link.launch_us + laps * (path.ranks - 1) * link.hop_us
    if path.between is None:
        return Algorithm(fixed_us, Leg(inside, link.ramp_us))
    fixed_us += laps * min(path.hosts, path.ranks - 1) * network.hop_us
    between = sent / (network.share * _host_rate(path.between, speeds))
    return Algorithm(fixed_us, Leg(inside, link.ramp_us), Leg(between, network.ramp_us))


def _nvls(path: CollectivePath, speeds: Speeds) -> Algorithm | None:
    """The switch does the summing, so a GPU sends its data once, and its own part of the sum."""
    link = speeds.links[path.inside.medium]
    if not path.inside.has_nvls or path.gpu_count < _FEWEST_GPUS_HELPED_BY_NVLS:
        return None
    sent = 1 + 1 / min(path.gpu_count, _MOST_GPUS_THAT_SHARE_NVLS_WORK)
    inside = sent / (link.nvls_share * path.inside.gb_per_s)
    return Algorithm(link.nvls_launch_us, Leg(inside, link.nvls_ramp_us), uses_nvls=True)


def _tree(
    path: CollectivePath, between: Between, in_a_host: Algorithm, speeds: Speeds
) -> Algorithm:
    """Each host sums its own GPUs first. Two hosts then send half as much as a ring would."""
    link, network = speeds.links[path.inside.medium], speeds.network
    inside = in_a_host.inside.seconds_per_gb
    fixed_us = link.launch_us + 2 * (path.gpu_count - 1) * link.hop_us
    if in_a_host.uses_nvls:
        fixed_us = min(fixed_us, in_a_host.fixed_us)
    else:
        inside /= network.tree_inside_share
    sent = 1 if path.hosts == 2 else 2
    return Algorithm(
        fixed_us + 2 * math.log2(path.hosts) * network.hop_us,
        Leg(inside, network.tree_ramp_us),
        Leg(sent / (network.share * _host_rate(between, speeds)), network.tree_ramp_us),
        in_a_host.uses_nvls,
    )


def _exchange(path: CollectivePath, speeds: Speeds) -> Algorithm:
    """Every GPU sends straight to its peers."""
    link, network = speeds.links[path.inside.medium], speeds.network
    sent = bus_bytes(path.test, 1, path.ranks)
    inside = sent * _share_inside(path) / (link.share * path.inside.gb_per_s)
    inside += _kept(path) / link.exchange_local_gb_per_s
    fixed_us = link.launch_us + _STEPS_OF_AN_EXCHANGE * link.hop_us
    if path.between is None:
        return Algorithm(fixed_us, Leg(inside, link.exchange_ramp_us))
    share = network.sendrecv_share if path.test == Test.SENDRECV else network.exchange_share
    rate = share * _nic_rate(path, path.between, _host_rate(path.between, speeds))
    fixed_us += (1 if path.test == Test.SENDRECV else path.hosts) * network.hop_us
    return Algorithm(
        fixed_us, Leg(inside, link.exchange_ramp_us), Leg(sent / rate, network.ramp_us)
    )


def _kept(path: CollectivePath) -> float:
    """The share of a message that a GPU copies within its own memory."""
    return 0 if path.test in _TESTS_WITHOUT_A_LOCAL_PART else 1 / path.ranks


def _share_inside(path: CollectivePath) -> float:
    """The share of what a GPU sends that goes over its links, and not through a NIC."""
    is_one_slot = path.inside.medium in PCIE_MEDIA  # the way to the NIC is also the way to a peer
    if path.hosts == 1 or (path.gpu_count > 1 and (is_one_slot or path.test == Test.SENDRECV)):
        return 1
    others = path.gpu_count - 1
    return others / path.gpu_count if path.test in RING_TESTS else others / (path.ranks - 1)


def _host_rate(between: Between, speeds: Speeds) -> float:
    return min(between.gb_per_s, speeds.network.pcie_share * between.pcie_gb_per_s)


def _nic_rate(path: CollectivePath, between: Between, host_rate: float) -> float:
    """The bus bandwidth that the NICs allow. Only rings spread one GPU's traffic over all."""
    if path.test in RING_TESTS:
        return host_rate
    each = host_rate / path.gpu_count
    if path.test == Test.SENDRECV:
        return max(each, min(between.nic_gb_per_s, between.pcie_gb_per_s / path.gpu_count))
    return each * (path.ranks - 1) / (path.ranks - path.gpu_count)


def _longest(path: CollectivePath, size: float, speeds: Speeds) -> float:
    margins, between = speeds.margins, path.between
    worst = path._replace(
        inside=path.inside.at_worst or path.inside,
        between=between and between._replace(gb_per_s=between.least_gb_per_s),
    )
    inside_margin, between_margin = speeds.links[worst.inside.medium].low, speeds.network.low
    is_pcie = worst.inside.medium in PCIE_MEDIA
    if not (worst.inside.is_known_switch or is_pcie):
        inside_margin *= margins.without_switch
    if path.test not in RING_TESTS:
        inside_margin *= 1 if is_pcie else margins.exchange
        between_margin *= margins.exchange_between_hosts
    if between:
        inside_margin = min(inside_margin, speeds.network.low)
        between_margin *= 1 if between.has_gpudirect else margins.without_gpudirect
    plain = next(_algorithms(worst, speeds))
    inside, outside = plain.inside.seconds(size), plain.between.seconds(size)
    slow = plain.fixed_us / 1e6 + max(inside / inside_margin, outside / between_margin)
    delay_us = margins.slow_launch_us + math.log2(path.hosts) * margins.slow_network_us
    size_margin = 1 if is_pcie else _size_margin(path, size, speeds)
    return max(slow / size_margin, plain.seconds(size) + delay_us / 1e6)


def _size_margin(path: CollectivePath, size: float, speeds: Speeds) -> float:
    is_steady = path.hosts == 1 and path.test in RING_TESTS
    sizes = speeds.margins.middle_sizes if is_steady else speeds.margins.erratic_middle_sizes
    settled = math.log(size / (sizes.from_mib << 20), sizes.to_mib / sizes.from_mib)
    return sizes.margin + (1 - sizes.margin) * min(1, max(0, settled))


def _shortest(path: CollectivePath, size: float, speeds: Speeds) -> float:
    link, network = speeds.links[path.inside.medium], speeds.network
    return min(
        Algorithm(
            each.fixed_us * speeds.margins.fast_launch,
            Leg(each.inside.seconds_per_gb / link.high),
            Leg(each.between.seconds_per_gb / network.high),
        ).seconds(size)
        for each in _algorithms(path, speeds)
    )
