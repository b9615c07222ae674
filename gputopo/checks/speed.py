"""Says where the speed of transfers cannot be judged, and why.

The verdict is unknown, with the reason, for a log that:

- lacks some of its `Rank` lines, crashed, or stops before the size that its header promises;
- shows no peer access between GPUs that are built fully wired, or does not fit the matrix beside
  it;
- names no model, where `--model` is not given;
- is slow, and shows a setting that can explain it, such as `NCCL_P2P_DISABLE=1`;
- is slow, and has no size of 16 MiB or more;
- is normal until its last size, and slow there;
- has slow reads or kernel copies between GPUs over PCIe, which some healthy hosts have too;
- shows up to four SXM GPUs that are too slow for an NVSwitch but normal for a board without one, or
  host copies at the speed of the previous PCIe generation. Either may be by design.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from gputopo.checks.rule import (
    MEASURE,
    CheckRequest,
    Note,
    NotTested,
    Outcomes,
    with_headline,
)
from gputopo.defects import Undecided, blame
from gputopo.interconnect.expected import expectation_for, falls_short, under_low
from gputopo.interconnect.measured import excuse_for
from gputopo.interconnect.pcie import pcie_limit
from gputopo.interconnect.sweeps import dips
from gputopo.prose import briefly_named, byte_size, listed, named, rate
from gputopo.reading.measurement import (
    SMALLEST_JUDGED_BYTES,
    SMALLEST_JUDGED_IN_A_LOG,
    Measurement,
    Status,
    Test,
)

Limits = Callable[[CheckRequest, Sequence[Measurement]], Outcomes]


def speed_on_one_host(request: CheckRequest) -> Outcomes:
    return speed_remarks(request, _limits_on_one_host, _on)


def speed_remarks(
    request: CheckRequest, limits: Limits, where: Callable[[Sequence[Measurement]], str]
) -> Outcomes:
    for outcome in _judge_speed(request, limits, where):
        yield with_headline(outcome, "Cannot tell whether the speed is as it should be.")


def _judge_speed(
    request: CheckRequest, limits: Limits, where: Callable[[Sequence[Measurement]], str]
) -> Outcomes:
    machine = request.machine
    standard = [m for m in request.measurements if m.is_standard_test and m.status == Status.OK]
    if unverified := [m for m in standard if not m.verified]:
        tools = listed(dict.fromkeys(m.tool for m in unverified))
        yield NotTested(f"data integrity: {tools} did not verify the bytes, or does not say so")
    yield from limits(request, standard)
    recovered = [m for m in standard if m.is_logged and m in dips(machine).recovered]
    if recovered:
        sizes = listed(dict.fromkeys(byte_size(m.size_bytes or 0) for m in recovered))
        yield Note(f"The speed of {tests_in(recovered)} dips at {sizes}, and then recovers.")
    excused = defaultdict(list)
    for m in standard:
        if m.is_judged and m not in recovered and (excuse := excuse_for(machine, m)):
            excused[excuse].append(m)
    for excuse, some in excused.items():
        if low := [m for m in some if falls_short(machine, m)]:
            yield Undecided(
                f"The speed of {tests_in(low)} is low{where(low)}, but {excuse}.",
                headline=f"Transfers{where(low)} are slow, but it may not be a fault.",
            )
        else:
            yield NotTested(f"full speed: {excuse}")


def _limits_on_one_host(request: CheckRequest, standard: Sequence[Measurement]) -> Outcomes:
    by_size = sorted(standard, key=lambda m: m.size_bytes or 2**60)
    largest = {(m.test, m.gpus): m for m in by_size}.values()
    if small := [m for m in largest if not m.is_judged]:
        yield from _too_small_to_judge(request, small)
    if middle := [m for m in largest if m.is_judged and not m.saturates_link]:
        size = byte_size(SMALLEST_JUDGED_BYTES)
        yield NotTested(f"a slight loss of speed in {tests_in(middle)}, which shows from {size} up")
    judged = [m for m in standard if m.is_judged]
    if unknown := [m for m in judged if expectation_for(request.machine, m) is None]:
        yield from without_expectation(request, unknown)
    yield from _slow_unless_the_host_is_older(request, judged)


def _on(rows: Sequence[Measurement]) -> str:
    return f" on {briefly_named(blame(m.gpus for m in rows))}"


def without_expectation(request: CheckRequest, unknown: Sequence[Measurement]) -> Outcomes:
    subject = f"speed of {tests_in(unknown)}"
    if not any(m.is_logged for m in unknown):
        yield NotTested(f"the {subject}: what to expect of these links is unknown")
    elif all(gpu.name for gpu in request.gpus):
        yield Undecided(f"What to expect for the {subject} is unknown for this model and links.")
    else:
        yield Undecided(f"The {subject} cannot be judged without the GPUs' model. Add --model.")


def _slow_unless_the_host_is_older(request: CheckRequest, large: Sequence[Measurement]) -> Outcomes:
    """`low` allows for an older host, which a log can neither show nor rule out."""
    doubtful = []
    for m in large:
        is_host_copy = m.is_logged and m.test in (Test.H2D, Test.D2H)
        if is_host_copy and (expected := expectation_for(request.machine, m)):
            limit = pcie_limit(request.machine, request.reading.gpus_by_index[m.gpus[0]])
            allowance = limit.nominal / limit.least_nominal if limit else 1
            is_pcie = limit is not None and limit.nominal == expected.nominal
            if is_pcie and expected.low <= (m.gb_per_s or 0) < expected.low * allowance:
                doubtful.append(m)
    if doubtful:
        yield Undecided(
            f"Host copies of {named(sorted({m.gpus[0] for m in doubtful}))} run at "
            f"{rate(min(m.gb_per_s or 0 for m in doubtful))} GB/s: low for this model's PCIe, but "
            "normal on an older host. Run `gputopo check --measure` on the machine.",
            MEASURE,
            names_command=True,
        )


def _too_small_to_judge(request: CheckRequest, small: Sequence[Measurement]) -> Outcomes:
    is_log = all(m.is_logged and m.is_collective for m in small)
    limit = byte_size(SMALLEST_JUDGED_IN_A_LOG if is_log else SMALLEST_JUDGED_BYTES)
    if slow := [m for m in small if under_low(request.machine, m)]:
        yield Undecided(
            f"The speed of {tests_in(slow)} looks low{_on(slow)}, but a verdict needs "
            f"transfers of {limit}. Use that size, and free the memory for it if that is short.",
            headline=f"Transfers{_on(slow)} look slow, but are too small to be sure.",
        )
    else:
        yield NotTested(f"the speed of {tests_in(small)}, which is judged only from {limit} up")


def tests_in(measurements: Sequence[Measurement]) -> str:
    return listed(dict.fromkeys(measurement.test for measurement in measurements))
