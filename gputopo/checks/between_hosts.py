"""Judges a benchmark that spans hosts. It shows their speed and data, and no host's links."""

from collections.abc import Iterable, Sequence

from gputopo.checks.rule import RUN_WITH_DEBUG_LOG, CheckRequest, Note, Outcomes
from gputopo.checks.speed import speed_remarks, tests_in, without_expectation
from gputopo.checks.summary import Openings
from gputopo.defects import Undecided
from gputopo.defects.transfers import TCP_GB_PER_S
from gputopo.interconnect.expected import across_hosts, expectation_for
from gputopo.interconnect.sweeps import Sweep, lasting_dips, logged_sweeps
from gputopo.prose import byte_size, listed, rate
from gputopo.reading.measurement import SMALLEST_JUDGED_IN_A_LOG, Measurement
from gputopo.reading.network import Network

_FASTEST_NIC_GBIT = 800
_TOO_FAST = 1.25  # times `high`


def speed(request: CheckRequest) -> Outcomes:
    return speed_remarks(request, _limits, lambda _: "")


def openings(request: CheckRequest) -> Openings:
    hosts = request.reading.host_count
    return Openings(
        links=f"This log spans {hosts} hosts, so only its speed and its data are judged.",
        all_clear=f"No fault shows in this run on {hosts} hosts.",
        are_links_open=False,
    )


def next_command(_: CheckRequest, undecided: Sequence[Undecided]) -> str:
    commands = {each.command or RUN_WITH_DEBUG_LOG for each in undecided}
    return commands.pop() if len(commands) == 1 else RUN_WITH_DEBUG_LOG


def _limits(request: CheckRequest, standard: Sequence[Measurement]) -> Outcomes:
    reading = request.reading
    peaks = {m.test: m for m in sorted(standard, key=lambda m: m.gb_per_s or 0)}.values()
    if not peaks:
        return
    sweeps = list(logged_sweeps(request.machine))
    expected = {sweep.last: expectation_for(request.machine, sweep.last) for sweep in sweeps}
    typical = listed(dict.fromkeys(rate(e.typical) for e in expected.values() if e))
    yield Note(
        f"The bus bandwidth of its {len(reading.gpus)} ranks peaks at {_spelled(peaks)}."
        + (f" Typical at the largest size is {typical}." if typical else "")
    )
    if small := [m for m in peaks if m.test not in {each.test for each in expected}]:
        size = byte_size(SMALLEST_JUDGED_IN_A_LOG)
        yield Undecided(
            f"The speed of {tests_in(small)} is judged from {size} up. Run it with -e 1G."
        )
    too_fast = [m for m, e in expected.items() if e and (m.gb_per_s or 0) > _TOO_FAST * e.high]
    if too_fast and reading.network:
        yield Undecided(
            f"The NICs that --network states cannot carry {_spelled(too_fast)}. Give each host's "
            "count of NICs, and the rate of one in Gbit/s."
        )
    # Hosts whose GPUs reach the NICs through the CPU have a `low` that sockets can meet.
    has_fast_nics = any(e is None or e.typical > 2 * TCP_GB_PER_S for e in expected.values())
    if has_fast_nics and _is_like_tcp(peaks):
        yield Undecided(
            f"A peak of {_spelled(peaks)} is the speed of TCP sockets, not of InfiniBand or "
            "RoCE. NCCL's debug log shows which it uses.",
            RUN_WITH_DEBUG_LOG,
            "Traffic between hosts runs at the speed of TCP sockets.",
        )
    yield from _without_known_nics(request, [s for s in sweeps if expected[s.last] is None])


def _without_known_nics(request: CheckRequest, sweeps: Sequence[Sweep]) -> Outcomes:
    """A run passes only if it is fast enough for the best NICs that its GPUs could have."""
    reading = request.reading
    fastest = Network(nics=len(reading.gpus) // reading.host_count, gbit_per_s=_FASTEST_NIC_GBIT)
    at_best = {m: across_hosts(reading, m, fastest) for sweep in sweeps for m in sweep.rows}
    low = {m for m, e in at_best.items() if e and (m.gb_per_s or 0) < e.low}
    slower = [s.last if s.last in low else next(lasting_dips(s, low), None) for s in sweeps]
    if unknown := [sweep.last for sweep in sweeps if at_best[sweep.last] is None]:
        yield from without_expectation(request, unknown)
    elif any(slower):
        yield Undecided(
            f"Whether {_spelled(filter(None, slower))} is normal depends on the NICs, which the "
            "log does not show. Add the output of `ibstat`, or state them as in --network 8x400.",
            "ibstat",
            names_command=True,
        )


def _is_like_tcp(rows: Iterable[Measurement]) -> bool:
    return all((m.gb_per_s or 0) < TCP_GB_PER_S for m in rows)


def _spelled(rows: Iterable[Measurement]) -> str:
    return listed(
        f"{rate(m.gb_per_s)} GB/s in {m.test}" for m in sorted(rows, key=lambda m: m.test)
    )
