"""Rules on whether the process has the GPUs that it should."""

from collections import defaultdict

from gputopo.checks.rule import CheckRequest, Note, Outcomes, rule
from gputopo.defects import Actor, Effect, Fault, Kind, Ticket, Undecided
from gputopo.interconnect.islands import Requirement
from gputopo.placement.occupancy import Need, unavailable
from gputopo.prose import briefly_named, counted

_MEANINGS = {
    Requirement.PAIRED: "each GPU linked to another of the set",
    Requirement.CONNECTED: "one island of linked GPUs",
    Requirement.FULL: "every pair linked",
    Requirement.P2P: "peer access between all",
}


@rule(
    Kind(
        "requirement-unmet",
        Effect.BREAKS,
        "The GPUs do not meet the requirement.",
        ticket=Ticket(
            "Please give us GPUs that meet this requirement.",
            "nvidia-smi topo -m",
            "it shows our GPUs, and NV with a number for each pair that is linked",
        ),
    )
)
def requirement_unmet(request: CheckRequest) -> Outcomes:
    """The set is not what `--require` or `--count` asked for.

    Where the input cannot show whether a requirement is met, the verdict is unknown instead.
    """
    if request.count is not None and request.is_set_known and len(request.gpus) < request.count:
        yield Fault(
            request.gpus,
            f"Usable GPUs: {len(request.gpus)}, where the required count is {request.count}.",
            "Check that none is hidden by a variable or missing from the machine, or ask for more.",
            Actor.TENANT,
            headline=f"The job has {counted(len(request.gpus), 'usable GPU')}, and requires "
            f"{request.count}.",
        )
    if request.require is None or not request.gpus:
        return
    is_met = request.machine.meets(request.gpus, request.require)
    wanted = f"`{request.require}` ({_MEANINGS[request.require]})"
    if is_met is None:
        words = request.words
        command = words.peer_command if request.require == Requirement.P2P else words.matrix_command
        yield Undecided(
            f"Whether the set is {wanted} is not in the input. Add the output of "
            f"`{command}`, with the command line above it.",
            command,
            "Cannot tell whether your GPUs meet your requirement.",
            names_command=True,
        )
    elif not is_met:
        found = f"the set's pairing is `{request.pairing}`"
        if request.require == Requirement.P2P:
            found = "some pairs have none"
        elif request.machine.stoppages(request.indices):
            found = "a fault stops traffic over its links"
        yield Fault(
            request.gpus,
            f"The job requires {wanted}, but {found}.",
            f"`gputopo select {len(request.gpus)} --require {request.require}` finds such a set if "
            "there is one; otherwise ask for other GPUs.",
            Actor.TENANT,
            headline=f"The GPUs lack what the job requires: {_MEANINGS[request.require]}.",
        )


@rule(
    Kind(
        "visible-devices-invalid",
        Effect.BREAKS,
        "The variable that selects the GPUs has a bad entry.",
    )
)
def visible_devices_invalid(request: CheckRequest) -> Outcomes:
    """`CUDA_VISIBLE_DEVICES`, or ROCm's like, has an unknown or repeated entry.

    CUDA silently stops at an unknown entry, and a repeated one hides every GPU.

    It does not fire on a UUID that names exactly one GPU or MIG instance. Nor does it fire on an
    empty value or `-1`, which hide the GPUs on purpose.
    """
    if fault := request.reading.visible_devices_fault:
        yield Fault(
            (),
            fault,
            f"List each GPU once, by an index or a UUID from `{request.words.list_command}`; "
            "or unset it.",
            Actor.JOB,
        )


def occupied_gpus(request: CheckRequest) -> Outcomes:
    """A sound GPU may still be of no use to a new job."""
    by_reason = defaultdict(list)
    for index, why in unavailable(request.gpus, Need(is_live=True)).items():
        by_reason[why].append(index)
    for why, indices in by_reason.items():
        yield Note(f"A new job could not use {briefly_named(indices)} when it was read: {why}.")
