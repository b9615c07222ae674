"""Assertions on a topology, for test suites."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, permutations

from gputopo.api.types import Topology
from gputopo.api.words import LinkKindName, PairingName, RequirementName
from gputopo.checks.findings import CheckResult
from gputopo.checks.order import read_order
from gputopo.checks.verdict import ABOUT_PAIRING, check_machine
from gputopo.defects import Effect
from gputopo.errors import UsageError, is_number_between, shown
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Pairing, requirement
from gputopo.placement.selection import positive
from gputopo.prose import counted, index_list, listed, rate
from gputopo.reading.devices import Gpu
from gputopo.reading.links import LinkKind
from gputopo.reading.lookup import GpuRefs, as_list, find_gpus
from gputopo.reading.measurement import Status, Test
from gputopo.render.text import printable, sample_notice, sections
from gputopo.render.topology import matrix_text


def assert_topology(
    topo: Topology,
    *,
    gpus: GpuRefs | None = None,
    count: int | None = None,
    pairing: PairingName | Pairing | None = None,
    require: RequirementName | None = None,
    kind: LinkKindName | LinkKind | None = None,
    min_gb_per_s: float | None = None,
    ignore: Iterable[str] = (),
    expect: str | None = None,
) -> None:
    """Raises AssertionError, with the matrix, unless `gpus` are sound and known to be as described.

    `count` and `pairing` must match exactly, and `require` is as in `check()`. `kind` is the link
    kind of every pair; `PCIe` takes any PCIe path. `min_gb_per_s` is the least one-way rate between
    any two: the measured peer copy where the topology holds one, else the nominal rate. `expect` is
    a description such as `8x H100 SXM`, as in `check()`; a fact of it that the topology does not
    show raises too.

    It also raises for each fault for which `check()` fails, unless its code is in `ignore`, and
    for a logged or measured error that nothing explains. A set that is only unpaired fails just
    the claims that it does not meet.
    """
    __tracebackhide__ = True
    if all(each is None for each in (count, pairing, require, kind, min_gb_per_s, expect)):
        raise UsageError(
            "Nothing is asserted. Give expect, count, pairing, require, kind or min_gb_per_s."
        )
    if count is not None and count != 0:
        positive(count, "GPU count")
    if min_gb_per_s is not None and not is_number_between(min_gb_per_s, 1e-9, 1e9):
        raise UsageError(f"min_gb_per_s is {shown(min_gb_per_s)}. Give a number above zero.")
    named = None if gpus is None else as_list(gpus)
    machine, chosen = Interconnect(topo), find_gpus(topo, named, skip_lost=True)
    actual, required = machine.pairing(chosen), requirement(require)
    # The count shows that seven GPUs of a board are a share. A wrong one has its own sentence.
    share = count if count == len(chosen) > 0 else None
    report = check_machine(machine, named, count=share, ignore=ignore, order=read_order(expect))
    failures = list(_faults(report))
    failures += (
        f"{line.subject}: expected {line.ordered}, which the topology does not show."
        for line in report.order
        if line.is_met is None
    )
    failures += map(printable, machine.assess({gpu.index for gpu in chosen}).unexplained)
    if count is not None and len(chosen) != count:
        failures.append(f"Expected {counted(count, 'GPU')}, found {len(chosen)}.")
    if pairing is not None and actual != Pairing.named(pairing, "pairing"):
        failures.append(f"Expected the pairing `{pairing}`, found `{actual}`.")
    if required and not (is_met := machine.meets(chosen, required)):
        outcome = "cannot be judged" if is_met is None else "is not met"
        is_stopped = machine.stoppages({gpu.index for gpu in chosen})
        why = "a fault stops traffic in the set" if is_stopped else f"the pairing is `{actual}`"
        failures.append(f"The requirement `{required}` {outcome}; {why}.")
    if (kind is not None or min_gb_per_s is not None) and len(chosen) < 2:
        failures.append(
            f"Expected links, but there is no pair among {counted(len(chosen), 'GPU')}."
        )
    if kind is not None and (others := list(_other_kinds(topo, chosen, kind))):
        failures.append(f"Expected {kind} between every pair, found {listed(others)}.")
    if min_gb_per_s is not None and (slow := list(_too_slow(topo, chosen, min_gb_per_s))):
        failures.append(f"Expected at least {min_gb_per_s:g} GB/s, found {listed(slow)}.")
    if failures:
        context = [f"GPUs asserted on: {index_list(chosen) or 'none'}", *topo.problems]
        matrix = matrix_text(topo) if topo.gpus else None
        parts = ["\n".join(failures), matrix, "\n".join(map(printable, context))]
        raise AssertionError(sections([*parts, sample_notice(topo.sample_name)]))


def _faults(report: CheckResult) -> Iterator[str]:
    """A fault that may be in the set counts too. The pairing is for the caller to claim."""
    for finding in report.findings:
        if (
            finding.effect
            and finding.effect >= Effect.UNKNOWN
            and finding.code not in ABOUT_PAIRING
        ):
            yield printable(f"{finding.code}: {finding.headline} {finding.evidence}".rstrip())


def _other_kinds(topology: Topology, gpus: Sequence[Gpu], kind: str) -> Iterator[str]:
    expected = LinkKind.named(kind, "link kind")
    for a, b in combinations(gpus, 2):
        link = topology.between(a, b)
        if link.linked is None:
            yield f"{a}-{b} unknown"
        elif link.kind != expected and not (expected == LinkKind.PCIE and not link.linked):
            yield f"{a}-{b} {link.label}"


def _too_slow(topology: Topology, gpus: Sequence[Gpu], least: float) -> Iterator[str]:
    copies = {m.gpus: m for m in topology.measurements if m.test == Test.P2P and m.is_standard_test}
    for a, b in permutations(gpus, 2):
        if copy := copies.get((a.index, b.index)):
            if copy.status != Status.OK:
                yield f"{a} to {b} {copy.status}"
            elif (copy.gb_per_s or 0) < least:
                yield f"{a} to {b} measured {rate(copy.gb_per_s)}"
        elif topology.between(a, b).peer_access is False:
            yield f"{a} to {b} without peer access"
        elif (nominal := topology.between(a, b).gb_per_s) is None:
            yield f"{a} to {b} unknown"
        elif nominal < least:
            yield f"{a} to {b} nominal {rate(nominal)}"
