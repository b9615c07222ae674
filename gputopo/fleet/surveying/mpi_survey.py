"""Surveys every host of an MPI job into a folder, and judges it."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import replace

from gputopo.api.types import Topology
from gputopo.bandwidth.plan import parse_duration, parse_size
from gputopo.bandwidth.protocol import RailEnd
from gputopo.checks.baseline import domains_of
from gputopo.checks.findings import Verdict
from gputopo.errors import GputopoError, ParseError, UsageError, seconds_or_none
from gputopo.files import PathLike, check_not_input, write_atomically
from gputopo.fleet.criteria import read_criteria
from gputopo.fleet.judging.folder import load
from gputopo.fleet.judging.history import current_surveys, faults_of, uncleared
from gputopo.fleet.judging.node_check import NodeChecker
from gputopo.fleet.judging.verdict import judge
from gputopo.fleet.record import (
    RECORD_FILE,
    Host,
    NetworkTrials,
    SurveyRecord,
    digest_of,
    file_names,
    load_record,
)
from gputopo.fleet.report import FleetReport
from gputopo.fleet.surveying.allreduce import AllReduceRounds, SurveyedHost
from gputopo.fleet.surveying.dispatch import Dispatcher, serve
from gputopo.fleet.surveying.leader import Answer, Failed, Probe, Probed
from gputopo.fleet.surveying.mpi import ROOT, World
from gputopo.fleet.switches import Switches, from_slurm
from gputopo.hardware.rdma import is_selected
from gputopo.interconnect.nics import rail_ports
from gputopo.reading import Reading, snapshot
from gputopo.sources.host.system import host_name

_PROBE_SECONDS, _MEASURE_SECONDS, _ALLREDUCE_SECONDS = 90.0, 600.0, 300.0
_EXIT_STATUS = {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.UNKNOWN: 3}
_BAD_INPUT = 2
_KEPT = "+measured-"


@contextmanager
def _on_every_cpu() -> Iterator[None]:
    """Open MPI binds a rank to one core or socket, and a host's leader measures all its GPUs.

    The kernel still keeps the process inside its cgroup's CPUs.
    """
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


@_on_every_cpu()
def survey(
    directory: PathLike,
    measure: bool = False,
    allreduce: bool = False,
    timeout: float | None = None,
    size: float | str | None = None,
    nodes: PathLike | Iterable[str] | None = None,
    max_age: float | str | None = None,
    baseline: Topology | PathLike | None = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    network: str | None = None,
    count: int | None = None,
    expect: str | None = None,
    switches: PathLike | None = None,
    duration: float | str | None = None,
) -> FleetReport | None:
    """Call it on every rank. Rank 0's arguments count; it gets the report, and the others None.

    One rank on each host probes, and rank 0 writes the snapshots into `directory`. A host has
    `timeout` seconds for each step, and `size` is the bytes in an all-reduce between hosts. With
    `duration`, as in `10m`, the measurements and the all-reduces are each repeated for that long.
    The rest is as for `check`. If a rank stays silent, the job is aborted when rank 0 exits.
    """
    world = World(host_name() or "unnamed")
    if world.rank != ROOT:
        serve(world)
        return None
    dispatcher, status = Dispatcher(world), _BAD_INPUT
    try:
        timeout = seconds_or_none(timeout, "timeout")
        criteria = read_criteria(
            nodes, max_age, baseline, ignore, strict, network, count, expect, switches
        )
        if not allreduce:
            criteria.refuse_those_for_the_network()
        if (lasting := parse_duration(duration)) and not (measure or allreduce):
            raise UsageError("--duration repeats the transfers. Add --measure or --allreduce.")
        inputs = [
            each for each in (baseline, nodes, switches) if isinstance(each, str | os.PathLike)
        ]
        for file in (RECORD_FILE, *file_names(world.leaders.values())):
            check_not_input(Path(directory, file), inputs)
        trials = NetworkTrials(size_bytes=parse_size(size)) if allreduce else None
        run = _Survey(Path(directory), dispatcher, world.leaders, trials)
        seconds = timeout or (_MEASURE_SECONDS if measure else _PROBE_SECONDS)
        own = lasting if measure else None
        run.probe(Probe(measure=measure, seconds=seconds + 2 * (own or 0), duration=own))
        run.all_reduce(timeout or _ALLREDUCE_SECONDS, criteria.switches, lasting)
        report = judge(Path(directory), criteria).report
        status = _EXIT_STATUS[report.verdict]
        return report
    finally:
        dispatcher.stop(status)


class _Survey:
    """Saves its record before each step, since one killed rank ends the whole job at once."""

    def __init__(
        self,
        directory: Path,
        dispatcher: Dispatcher,
        leaders: dict[int, str],
        network: NetworkTrials | None,
    ) -> None:
        self._directory, self._dispatcher, self._network = directory, dispatcher, network
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(
                f"Cannot create the folder {directory}: {cause}. Name one that rank 0 can write to."
            ) from None
        self._taken_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._positions = {rank: position for position, rank in enumerate(leaders)}
        self._surveyed: dict[int, SurveyedHost] = {}
        self._addresses: dict[str, str] = {}
        cut_short = "The survey ended before it answered. Run the survey again."
        self._hosts = [
            Host(name=name, file=file, digest=digest_of(directory / file), why_absent=cut_short)
            for name, file in zip(leaders.values(), file_names(leaders.values()), strict=True)
        ]
        self._earlier: list[SurveyRecord] = []
        with suppress(ParseError):
            earlier = current_surveys([load_record(directory, RECORD_FILE)])
            self._earlier = [replace(each, earlier=()) for each in earlier]
        self._save()

    def probe(self, order: Probe) -> None:
        for rank in self._positions:
            self._dispatcher.order(rank, order)
        for rank, answer in self._dispatcher.answers():
            position = self._positions[rank]
            self._hosts[position] = self._receive(
                rank, self._hosts[position], answer, order.seconds
            )
        self._save()

    def all_reduce(self, seconds: float, switches: Switches | None, duration: float | None) -> None:
        if self._network is not None:
            surveyed = dict(sorted(self._surveyed.items()))
            switches, size = switches or from_slurm(self._addresses), self._network.size_bytes
            rounds = AllReduceRounds(self._dispatcher, surveyed, size, seconds, switches)
            self._network = rounds.run(duration)
            self._save()

    def _receive(self, rank: int, host: Host, answer: Answer | None, seconds: float) -> Host:
        if isinstance(answer, Failed):
            why = f"Probing it failed ({answer.reason}). Run `gputopo check` on it."
            return replace(host, why_absent=why)
        if not isinstance(answer, Probed):
            why = f"Rank {rank} gave no answer within {seconds:g} s. Look at whether it is hung."
            return replace(host, why_absent=why)
        path = self._directory / host.file
        try:
            reading = snapshot.decode(answer.snapshot)
            if path.is_symlink():
                path.unlink()  # or the write would follow it out of the folder
            _keep_measured_faults(path, reading)
            write_atomically(path, answer.snapshot)
        except (GputopoError, OSError) as error:
            return replace(host, why_absent=f"Its snapshot was not saved. {error}")
        if reading.gpus:
            gpus = tuple(gpu.name or "" for gpu in reading.allocated)
            domains = domains_of(reading.allocated)
            rails = _rails(reading, answer.nic_setting)
            surveyed = SurveyedHost(rank, gpus, domains, host.name, rails)
            self._surveyed[self._positions[rank]] = surveyed
            self._addresses[host.name] = answer.slurm_address
        why_unmeasured = answer.why_unmeasured
        return replace(host, digest=digest_of(path), why_absent=None, why_unmeasured=why_unmeasured)

    def _save(self) -> None:
        hosts = tuple(self._hosts)
        record = SurveyRecord(
            version=1, taken_at=self._taken_at, hosts=hosts, network=self._network
        )
        others = (e for e in current_surveys([*self._earlier, record]) if e is not record)
        earlier = tuple(each for each in others if faults_of(each))
        replace(record, earlier=earlier).save(self._directory)


def _rails(reading: Reading, setting: str) -> tuple[RailEnd | None, ...]:
    """NCCL_IB_HCA can pin only InfiniBand and RoCE ports, and the site's own value stands."""
    return tuple(
        RailEnd(nic=nic.name, gpu=gpu.index)
        if gpu and nic.name and nic.active and nic.link_layer and is_selected(nic.name, setting)
        else None
        for nic, gpu in rail_ports(reading)
    )


def _keep_measured_faults(path: Path, reading: Reading) -> None:
    """A snapshot with a fault that the new one has not measured again gets a name of its own."""
    checker = NodeChecker(read_criteria(), has_trials=False)
    for file in [*path.parent.glob(f"{path.stem}{_KEPT}*.json"), path]:
        with suppress(ParseError):
            earlier = load(file)
            if not earlier.measurements:
                continue
            old, new = (checker.node("", "", each, None) for each in (earlier, reading))
            is_open = any(uncleared(old, new, [new]))
            if is_open and file == path:
                date = re.sub("[^0-9T]", "", (earlier.taken_at or "")[:19])
                write_atomically(path.with_stem(f"{path.stem}{_KEPT}{date}"), path.read_bytes())
            elif not is_open and file != path:
                file.unlink()
