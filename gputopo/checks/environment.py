"""Rules on the job's surroundings: how it was launched, and how far the reading can be believed."""

from gputopo.checks.rule import CheckRequest, Outcomes, rule
from gputopo.defects import OTHER_NODE, Actor, Effect, Fault, Kind, Ticket
from gputopo.prose import listed
from gputopo.reading.host import HostFacts
from gputopo.reading.links import SWITCH_LEVELS

_MOST_HOPS_OF_A_FLAT_TREE = 2  # a root port and the GPU


@rule(
    Kind(
        "device-order-mismatch",
        Effect.MAY_BE_MEANT,
        "CUDA and nvidia-smi number the GPUs differently.",
        cost="A job can run on another GPU than you meant.",
    )
)
def device_order_mismatch(request: CheckRequest) -> Outcomes:
    """CUDA numbers these GPUs differently from nvidia-smi, and they are not all one model.

    `cuda:0` is then not the GPU that nvidia-smi calls 0. Set `CUDA_DEVICE_ORDER=PCI_BUS_ID`, or
    name GPUs by UUID.

    It does not fire on identical GPUs, or on an order that was chosen on purpose.
    """
    facts = request.reading.host_facts or HostFacts()
    if request.reading.cuda_order_differs and facts.variable("CUDA_DEVICE_ORDER") is None:
        order = listed(f"cuda:{gpu.cuda_index} is {gpu}" for gpu in request.reading.allocated)
        yield Fault(
            request.reading.allocated,
            f"CUDA counts the fastest GPU first, and nvidia-smi counts by address: {order}.",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs in CUDA_VISIBLE_DEVICES.",
            Actor.JOB,
        )


@rule(
    Kind(
        "nvlink-peers-hidden",
        Effect.MAY_BE_MEANT,
        "Each rank sees only its own GPU, so NCCL cannot use $link.",
    )
)
def nvlink_peers_hidden(request: CheckRequest) -> Outcomes:
    """Several ranks run on this node, but each can see only its own GPU.

    NCCL then cannot use the NVLinks between them. Request GPUs for the node and not for each task,
    or run all the ranks in one pod.

    It does not fire on a job of one rank a node, or where only `CUDA_VISIBLE_DEVICES` hides the
    rest.
    """
    gpus, facts = request.reading.gpus, request.reading.host_facts
    if facts is None or len(gpus) != 1 or request.reading.lost or not gpus[0].outward_ports:
        return
    if facts.local_ranks > 1 and facts.variable("SLURM_GPUS_ON_NODE") != "1":
        yield Fault(
            gpus,
            f"The launcher shows {facts.local_ranks} ranks on this node, but the driver shows this "
            f"process one GPU. Its {request.words.link}s lead to GPUs that it cannot use.",
            "Request GPUs for the node (--gpus-per-node, not --gpus-per-task), or one pod for all "
            "ranks.",
            Actor.JOB,
        )


@rule(Kind("topology-virtualized", Effect.NONE, "This virtual machine hides the real PCIe paths."))
def topology_virtualized(request: CheckRequest) -> Outcomes:
    """This is a virtual machine with a flat PCIe tree, so its PCIe levels are made up.

    NVLinks are still real. Measure, and ask the provider for its NCCL topology file.

    It does not fire on a small bare-metal host, or where the hypervisor passes the tree through.
    """
    reading = request.reading
    if not reading.virtualized or len(request.gpus) < 2:
        return
    levels = {link.pcie_level for link in reading.links_among(reading.gpus)}
    has_switch = any(len(gpu.pcie_path) > _MOST_HOPS_OF_A_FLAT_TREE for gpu in reading.gpus)
    if len(levels) == 1 and levels.isdisjoint((None, *SWITCH_LEVELS)) and not has_switch:
        yield Fault(
            request.gpus,
            f"In this VM every pair is {levels.pop()} on PCIe, whatever the real path.",
            "Measure, and ask the provider for its NCCL topology file (NCCL_TOPO_FILE).",
            Actor.TENANT,
        )


@rule(
    Kind(
        "topology-inconsistent",
        Effect.MAY_BE_MEANT,
        "The readings of the links of $gpus contradict each other.",
        ticket=Ticket(
            f"Please reset $gpus, {OTHER_NODE}.",
            "nvidia-smi topo -m",
            "the row and the column of $gpus disagree, or change between runs",
        ),
    )
)
def topology_inconsistent(request: CheckRequest) -> Outcomes:
    """The two ends of a link, or two sources, say different things.

    A link may have been retraining. Probe again; if it repeats, trust neither and reset the GPUs.
    """
    if conflicts := [
        each for each in request.reading.conflicts if request.indices.issuperset(each.gpus)
    ]:
        yield Fault(
            {index for conflict in conflicts for index in conflict.gpus},
            " ".join(conflict.message for conflict in conflicts[:4]),
            "Read the machine again. If it repeats, have the GPUs reset.",
            Actor.ADMINISTRATOR,
        )
