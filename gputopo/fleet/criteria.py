"""What a fleet is judged against. It is read first, so a typing slip does not cost a survey."""

from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from gputopo import api
from gputopo.api.types import Topology
from gputopo.bandwidth.plan import parse_duration
from gputopo.checks.codes import known_code
from gputopo.checks.order import read_order
from gputopo.errors import UsageError
from gputopo.files import PathLike
from gputopo.fleet.hostlists import Hosts, read_hosts
from gputopo.fleet.switches import Switches, read_switches
from gputopo.hardware.descriptions import Description
from gputopo.interconnect import Interconnect
from gputopo.placement.selection import positive
from gputopo.reading import moment_of
from gputopo.reading.network import Network, parse_network

_MOST_CLOCK_SKEW = timedelta(minutes=5)


class Criteria(NamedTuple):
    nodes: tuple[str, ...]
    max_age: float | None  # seconds
    baseline: Interconnect | None
    ignore: frozenset[str]
    strict: bool
    network: Network | None
    gpu_count: int | None  # the fewest that each node must have
    order: Description | None
    switches: Switches | None

    def refuse_those_for_the_network(self) -> None:
        """Where there is no all-reduce between hosts."""
        if option := "--network" if self.network else "--switches" if self.switches else None:
            raise UsageError(
                f"{option} judges the all-reduce between hosts, and there is none. Run a survey "
                "with --mpi --allreduce, or leave it out."
            )

    def why_too_old(self, taken_at: str | None) -> str | None:
        if self.max_age is None:
            return None
        moment = moment_of(taken_at)
        if moment is None:
            return "does not say when it was taken, which --max-age needs"
        if is_in_the_future(moment):
            return "is dated in the future, so a clock is wrong and its age is unknown"
        age = datetime.now(timezone.utc) - moment
        return "is older than --max-age" if age.total_seconds() > self.max_age else None


def is_in_the_future(moment: datetime) -> bool:
    return moment - datetime.now(timezone.utc) > _MOST_CLOCK_SKEW


def read_criteria(
    nodes: Hosts | None = None,
    max_age: float | str | None = None,
    baseline: Topology | PathLike | None = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    network: str | None = None,
    count: int | None = None,
    expect: str | None = None,
    switches: PathLike | None = None,
) -> Criteria:
    if baseline is not None and not isinstance(baseline, Topology):
        baseline = api.load(baseline)
    codes = [ignore] if isinstance(ignore, str) else ignore
    return Criteria(
        nodes=() if nodes is None else read_hosts(nodes),
        max_age=parse_duration(max_age, "age"),
        baseline=None if baseline is None else Interconnect(baseline),
        ignore=frozenset(map(known_code, codes)),
        strict=strict,
        network=parse_network(network),
        gpu_count=None if count is None else positive(count, "GPU count"),
        order=read_order(expect),
        switches=None if switches is None else read_switches(switches),
    )
