"""Rules that compare a machine with a known good one, or with other machines.

`gputopo.fleet` applies those that need several machines, and takes their codes from here.

A container may be given only some of a node's GPUs. gputopo notices that from GPUs that it may not
open, from gaps in the device minors, or from links to GPUs that are out of sight. Against a
baseline, missing GPUs then make the verdict unknown.

If just one linked GPU is out of sight, it may have been withheld, or it may have left the bus. A
baseline then gives unknown. A fleet counts the node as an outlier, because its snapshots are meant
to be of whole nodes.

A container that holds the first GPUs of a switched or unlinked node may show none of these signs.
It then looks like a node that has lost the others, so take snapshots outside containers.
"""

from collections.abc import Iterable, Sequence

from gputopo.checks.rule import CheckRequest, NotTested, Outcomes, rule, with_headline
from gputopo.defects import (
    OTHER_NODE,
    Actor,
    Defect,
    Effect,
    Fault,
    Kind,
    Part,
    Ticket,
    Undecided,
    blame,
)
from gputopo.defects.links import LinksDown
from gputopo.defects.transfers import Slow
from gputopo.differences.machines import (
    MachineDiff,
    are_other_models,
    compare,
    partial_view_text,
    twins,
)
from gputopo.differences.shape import Shape, shape_of
from gputopo.differences.speeds import gaps_between, gaps_text, speeds_of
from gputopo.interconnect import Interconnect
from gputopo.interconnect.nvlink import active_links, degraded
from gputopo.prose import listed
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu

DomainId = tuple[str, int]  # a cluster UUID and a clique id

_SNAPSHOT = "gputopo snapshot -o FILE"
_REMEDY = "Drain the node. If the change is intended, take a new baseline."


@rule(
    Kind(
        "baseline-mismatch",
        Effect.SLOWS,
        "This machine differs from the baseline.",
        ticket=Ticket(
            f"Please restore what differs, {OTHER_NODE}.",
            "nvidia-smi topo -m",
            "it shows the links as they are now",
        ),
    )
)
def baseline_mismatch(request: CheckRequest) -> Outcomes:
    """The machine's shape differs from that of the `--baseline` snapshot, or it is slower.

    Shape is the number of GPUs, their links, their PCIe links and paths, peer access, and the NICs
    that they rely on. A rate must be at least 10% lower, and by more than the scatter of similar
    paths. Drain the node, or take a new baseline. A difference outside the set is only a warning.

    It does not fire on other UUIDs, addresses or numbering, on another driver, on links that MIG
    has switched off, on a busy GPU's speed, or on a fact that either side lacks. Gains alone
    are only a note. A baseline of another GPU model or with a fault of its own, or a container's
    view of part of the node, leaves the verdict unknown.
    """
    if request.baseline is not None:
        for outcome in _against(request, request.baseline):
            yield with_headline(outcome, "Cannot tell whether this machine matches the baseline.")


def _against(request: CheckRequest, baseline: Interconnect) -> Outcomes:
    golden, shape = shape_of(baseline.reading), shape_of(request.reading)
    if not golden.gpus:
        yield Undecided("The baseline has no GPU. Take one on a healthy machine.", _SNAPSHOT)
    elif are_other_models(golden, shape):
        yield Undecided(
            f"The baseline is of another GPU model ({listed(sorted(golden.models))}, not "
            f"{listed(sorted(shape.models))}). Take one on a healthy machine like this one.",
            _SNAPSHOT,
        )
    elif faults := _own_faults(baseline):
        yield Undecided(
            f"The baseline has a fault of its own ({listed(faults)}). "
            "Take one on a healthy machine.",
            _SNAPSHOT,
        )
    elif shape.gpus:
        comparison = compare(golden, shape)
        yield from _shape_outcomes(request, comparison)
        yield from _speed_outcomes(request, baseline.reading, golden, shape, comparison)


def links_lost_since_baseline(request: CheckRequest) -> list[Defect]:
    machine = request.machine
    if request.baseline is None or not machine.awaiting_fabric.isdisjoint(request.indices):
        return []
    originals = twins(request.baseline.reading, machine.reading)
    short = degraded(machine, not machine.contradiction, originals)
    return [each for each in short if each.gpus[0] in request.indices]


def _own_faults(baseline: Interconnect) -> list[str]:
    """One that is only slow, with all of its NVLinks, is still a floor to compare with."""

    def spoils_it(defect: Defect) -> bool:
        is_of_links = defect.part in (Part.LINKS, Part.PAIR) and defect.kind != Slow.kind
        return defect.effect == Effect.BREAKS or (defect.effect == Effect.SLOWS and is_of_links)

    codes = [each.kind.code for each in baseline.defects if spoils_it(each)]
    # The ports may be down while the paths still claim a link.
    if any(baseline.neighbours[g.index] and active_links(baseline, g) == 0 for g in baseline.gpus):
        codes.append(LinksDown.kind.code)
    return list(dict.fromkeys(codes))


def _shape_outcomes(request: CheckRequest, comparison: MachineDiff) -> Outcomes:
    if not comparison.is_settled:
        yield Undecided("The wiring is too intricate to match with the baseline's. See `diff`.")
        return
    if "linked" in comparison.unread:
        yield Undecided("The links cannot be read, so they were not compared with the baseline's.")
    elif comparison.unread:
        yield NotTested(f"against the baseline: {listed(comparison.unread_names)}")
    differences = list(comparison.differences)
    sign = request.machine.view.sign
    if sign and (doubts := [d for d in differences if d.depends_on_view and not d.is_gain]):
        yield Undecided(partial_view_text(sign, doubts))
        differences = [each for each in differences if each not in doubts]
    if differences and all(each.is_gain for each in differences):
        message = f"It has more than the baseline: {'; '.join(map(str, differences))}."
        yield Fault(
            (),
            message,
            "Take a new baseline.",
            Actor.ADMINISTRATOR,
            Effect.NONE,
            "This machine has more than the baseline.",
        )
    elif differences:
        places = [place for each in differences for place in each.places]
        is_count = any(not each.places for each in differences)
        yield Fault(
            blame(places),
            f"It differs from the baseline: {'; '.join(map(str, differences))}.",
            _REMEDY,
            Actor.ADMINISTRATOR,
            None if is_count else _effect(request, places),
            "This machine differs from the baseline at $gpus." if blame(places) else None,
        )


def _speed_outcomes(
    request: CheckRequest, baseline: Reading, golden: Shape, shape: Shape, comparison: MachineDiff
) -> Outcomes:
    expected, found = speeds_of(baseline, golden), speeds_of(request.reading, shape)
    gaps, doubts, compared = gaps_between(expected, found, shape, comparison.matching)
    if (expected or found) and not compared:
        yield NotTested("speed against the baseline: the two have no usable figure in common")
    if doubts := [gap for gap in doubts if gap.found < gap.expected]:
        yield Undecided(
            f"The figures are too noisy to tell if it is slower than the baseline: "
            f"{gaps_text(doubts)}. Measure both again while idle."
        )
    changed = {gpu for each in comparison.differences if each.is_loss for gpu in each.gpus}
    if slow := [gap for gap in gaps if gap.found < gap.expected and changed.isdisjoint(gap.gpus)]:
        places = [gap.gpus for gap in slow]
        narrowest = [gpus for gpus in places if len(gpus) <= 2] or places
        yield Fault(
            blame(narrowest),
            f"It is slower than the baseline: {gaps_text(slow)}.",
            f"Measure again while the machine is idle. {_REMEDY}",
            Actor.ADMINISTRATOR,
            _effect(request, places),
            "Transfers on $gpus are slower than the baseline.",
        )


def _effect(request: CheckRequest, places: Sequence[Sequence[int]]) -> Effect:
    return Effect.SLOWS if any(map(request.indices.issuperset, places)) else Effect.MAY_BE_MEANT


@rule(
    Kind(
        "nvlink-domain-split",
        Effect.MAY_BE_MEANT,
        "The GPUs are in different NVLink domains.",
        cost="Traffic between domains takes the network instead of NVLink.",
        ticket=Ticket(
            "Please give us GPUs inside one NVLink domain.",
            "nvidia-smi -q",
            "under Fabric, the GPUs differ in ClusterUUID or CliqueId",
        ),
    )
)
def nvlink_domain_split(request: CheckRequest) -> Outcomes:
    """The GPUs are in different NVLink domains, or a tray has fallen out of its rack's domain.

    A domain is a cluster UUID together with a clique id. Traffic between domains takes the network
    instead of NVLink. In `gputopo fleet`, it names a few trays that are in another clique than the
    rest of their cluster UUID, and a tray that is in no domain while most similar ones are. Drain
    them, and have them registered with the fabric again.

    It does not fire on a fleet of several whole racks, on a rack that is divided into large parts,
    or on single hosts with a cluster UUID of zero. Equal clique ids in different clusters are
    different domains.
    """
    if len(domains := domains_of(request.gpus)) > 1:
        yield Fault(
            request.gpus,
            f"These GPUs are in {len(domains)} NVLink domains.",
            "Ask for GPUs inside one domain.",
            Actor.TENANT,
        )


def domains_of(gpus: Iterable[Gpu]) -> frozenset[DomainId]:
    return frozenset(filter(None, map(domain_of, gpus)))


def domain_of(gpu: Gpu) -> DomainId | None:
    fabric = gpu.fabric
    if not (fabric and fabric.ready and fabric.cluster_uuid and fabric.cluster_uuid.strip("0-")):
        return None
    return None if fabric.clique_id is None else (fabric.cluster_uuid.lower(), fabric.clique_id)


@rule(Kind("fleet-outlier", Effect.MAY_BE_MEANT, "This node differs from similar nodes."))
def fleet_outlier(request: CheckRequest) -> Outcomes:
    """In `gputopo fleet`, a node differs in shape from similar nodes, or is slower than they are.

    A rate must be at least 10% under the cohort's, and by more than the cohort's noise explains.
    With `--allreduce`, so must a host's rate with two partners that are both fast with others.
    Drain the node.

    It does not fire on other UUIDs or numbering, on other hardware types, on a faster node, on a
    busy GPU's speed, or on a node that already has an error.
    """
    yield from ()


@rule(Kind("switch-slow", Effect.SLOWS, "A switch between the hosts is slow."))
def switch_slow(request: CheckRequest) -> Outcomes:
    """In a survey with `--allreduce`, a leaf, its uplinks or the spine slows the hosts behind it.

    It fails the fleet and drains no host. Without a map from `--switches` or from Slurm, it says
    only that many pairs of sound hosts are slow. If your spine is oversubscribed by design, add
    `--ignore switch-slow`.

    It does not fire on one slow pair, which is a note.
    """
    yield from ()


@rule(Kind("allreduce-failed", Effect.BREAKS, "An all-reduce between hosts failed."))
def allreduce_failed(request: CheckRequest) -> Outcomes:
    """In a survey with `--allreduce`, sums were wrong, a transfer hung, or a host cannot connect.

    A host is named only if it fails alone, or with two partners that both work with others. Drain
    it and check its network adapters. If none is named, run again with `NCCL_DEBUG=WARN`.

    It does not fire on a missing library or a busy GPU, or where NCCL cannot connect any hosts,
    which is usually a setting. Those leave the verdict unknown.
    """
    yield from ()
