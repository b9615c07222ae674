"""The least that a survey's all-reduces should reach, from the NICs of their hosts."""

from collections.abc import Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from gputopo.fleet.record import Trial
from gputopo.hardware.speeds import Speeds, speeds
from gputopo.interconnect.expected import Expectation, along
from gputopo.interconnect.paths import CollectivePath, Inside
from gputopo.reading.measurement import SMALLEST_JUDGED_IN_A_LOG, Status


class Floors:
    """`paths` has each host's path to one like host, or None where its NICs are unknown."""

    def __init__(
        self,
        paths: Sequence[CollectivePath | None],
        size_bytes: int,
        rail_counts: Mapping[int, int],
    ) -> None:
        self._paths, self._size_bytes, self._rail_counts = paths, size_bytes, rail_counts
        self._along = cache(self._expected_along)

    def expected(self, trial: Trial) -> Expectation | None:
        """That of the trial's slowest kind of host."""
        if trial.status != Status.OK or self._size_bytes < SMALLEST_JUDGED_IN_A_LOG:
            return None
        kinds = {(self._paths[h], self._rail_counts[h] if trial.nics else 0) for h in trial.hosts}
        known = [self._along(path, rails, len(trial.hosts)) for path, rails in kinds if path]
        return min(known, key=lambda each: each.low) if len(known) == len(kinds) else None

    def low(self, trial: Trial) -> float:
        expected = self.expected(trial)
        return expected.low if expected else 0

    def _expected_along(self, path: CollectivePath, rails: int, hosts: int) -> Expectation:
        if hosts > 2:
            return along(path._replace(hosts=hosts), self._size_bytes, speeds())
        network = speeds().network
        share = network.low_on_one_rail if rails else network.low_in_a_pair
        path = _on_one_rail(path, rails) if rails else path
        expected = along(path, self._size_bytes, _for_a_ring(share))
        # On two hosts NCCL's tree would be faster, but the survey asks for the ring.
        return replace(expected, typical=min(expected.typical, expected.nominal * network.share))


def _on_one_rail(path: CollectivePath, rails: int) -> CollectivePath:
    if path.between is None:
        return path
    rate = min(path.between.nic_gb_per_s, path.between.gb_per_s / rails)
    between = path.between._replace(
        gb_per_s=rate,
        least_gb_per_s=rate,
        pcie_gb_per_s=path.between.pcie_gb_per_s / path.gpu_count,
        description=f"one NIC of {8 * rate:g} Gbit/s on each host",
    )
    inside = Inside(path.inside.medium, float("inf"), "one GPU on each host")
    return path._replace(gpu_count=1, inside=inside, between=between)


def _for_a_ring(low: float) -> Speeds:
    """Logs need a wide margin for the sizes at which NCCL changes algorithm. A survey sets it."""
    constants = speeds()
    steady = replace(constants.margins.erratic_middle_sizes, margin=1)
    return replace(
        constants,
        network=replace(constants.network, low=low),
        margins=replace(constants.margins, erratic_middle_sizes=steady),
    )
