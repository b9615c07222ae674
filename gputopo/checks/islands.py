"""Remarks on how a set is linked, and what an unpaired set could do instead."""

from msgspec.structs import replace

from gputopo.checks.rule import CheckRequest, Outcomes, rule
from gputopo.defects import Actor, Effect, Fault, Kind
from gputopo.defects.pairing import BetterSet, Unpaired
from gputopo.interconnect.copies import typical_if_linked
from gputopo.interconnect.expected import expectation
from gputopo.interconnect.islands import Pairing
from gputopo.interconnect.nvlink import active_links
from gputopo.placement.choice import Choice, NoFitError
from gputopo.placement.selection import select_gpus
from gputopo.prose import index_list, listed
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Test


@rule(Kind("nvlink-islands", Effect.NONE, "The GPUs are in several $link islands."))
def nvlink_islands(request: CheckRequest) -> Outcomes:
    """The set spans several NVLink islands, with PCIe between them.

    This is how bridged machines are built. Keep each tensor-parallel group inside one island;
    `gputopo select N --tp K` gives such an order.
    """
    if request.pairing != Pairing.ISLANDS and request.assessment.odd_one is None:
        return
    islands = sorted(request.islands, key=len, reverse=True)
    groups = listed(f"[{index_list(island)}]" for island in islands)
    order = index_list(gpu for island in islands for gpu in island)
    yield Fault(
        request.gpus,
        f"{request.words.link} joins the GPUs only inside these groups: {groups}. "
        "Between the groups, traffic uses PCIe.",
        f"Keep each tensor-parallel group inside one island, with ranks in the order {order}.",
        Actor.JOB,
    )


@rule(Kind("xgmi-partial-mesh", Effect.NONE, "The GPUs can use only some of their xGMI links."))
def xgmi_partial_mesh(request: CheckRequest) -> Outcomes:
    """The set is part of a full xGMI mesh, such as that of eight MI300X.

    Each pair has one link and there is no switch, so a GPU's links to the GPUs outside the set lie
    idle. Expect less, or use the whole mesh.
    """
    if request.pairing != Pairing.FULL or not request.machine.model(request.gpus[0]).full_mesh:
        return
    gpu, used = request.gpus[0], len(request.gpus) - 1
    if used < (links := active_links(request.machine, gpu) or 0):
        yield Fault(
            request.gpus,
            f"Each GPU can use {used} of its {links} xGMI links, "
            "since the rest lead outside the set.",
            f"Expect that share of the full all-reduce rate, or use all {links + 1} GPUs.",
            Actor.JOB,
        )


@rule(Kind("mig-no-p2p", Effect.NONE, "MIG keeps $gpus from reaching other GPUs directly."))
def mig_no_p2p(request: CheckRequest) -> Outcomes:
    """A set of several devices includes MIG instances, which cannot reach other GPUs directly.

    Such a GPU has no links, and nor has a card that is bridged only to it, so that is not reported.
    Ask for whole GPUs if you need NVLink.

    It does not fire on one instance, or on MIG on a GPU outside the set.
    """
    partitioned = [gpu for gpu in request.gpus if gpu.mig]
    instances = (
        0 if request.gpus_were_named else (request.reading.visible_devices or "").count("MIG-")
    )
    if partitioned and max(len(request.gpus), instances) > 1:
        yield Fault(
            partitioned,
            "MIG instances have no NVLink or peer access, so their links were not judged.",
            "For work across GPUs, ask for whole GPUs.",
            Actor.TENANT,
        )


def with_alternative(request: CheckRequest, unpaired: Unpaired) -> Unpaired:
    gpu = request.reading.gpus_by_index[unpaired.gpus[0]]
    return replace(unpaired, rates=_rates(request, gpu), better=_better_set(request))


def _rates(request: CheckRequest, gpu: Gpu) -> tuple[float, float] | None:
    machine = request.machine
    now = expectation(machine, Test.P2P, [gpu, next(g for g in request.gpus if g != gpu)])
    linked = typical_if_linked(gpu, max(machine.link_counts[gpu.index].values(), default=None))
    # On AMD the path may be xGMI through other GPUs, whose rate is not known.
    if now is None or linked is None or request.reading.is_amd:
        return None
    return now.typical, linked


def _how_to_use(choice: Choice, reading: Reading) -> str:
    if not reading.is_probed:
        return f"--gpus {index_list(choice.gpus)}"
    # On a live machine, --gpus would change the verdict and leave the job where it is.
    if reading.is_amd or reading.lost or reading.forbidden:
        return " ".join(f"{name}={value}" for name, value in choice.env.items())
    return f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={index_list(choice.gpus)}"


def _better_set(request: CheckRequest) -> BetterSet | None:
    reading, size = request.reading, len(request.gpus)
    for offered in (reading.allocated, reading.gpus):
        for keep in (request.gpus[:1], ()):
            try:
                choice = select_gpus(request.machine, size, available=offered, include=keep)
            except NoFitError:
                continue
            assessment = request.machine.assess_for_job({gpu.index for gpu in choice.gpus})
            if assessment.effect < Effect.UNKNOWN and choice.pairing != Pairing.NONE:
                option = _how_to_use(choice, reading)
                return BetterSet(choice.gpus, option, is_allocated=offered == reading.allocated)
    return None
