"""GPUs that are gone, broken or slowed down."""

from collections.abc import Hashable, Sequence

from gputopo.defects import (
    FOR_ADMINISTRATOR,
    OTHER_NODE,
    Defect,
    Effect,
    Fault,
    Kind,
    Part,
    Scene,
    Ticket,
    Undecided,
    at_fault,
)
from gputopo.defects.logged import quoted
from gputopo.prose import counted, listed
from gputopo.reading.events import Event
from gputopo.reading.health import Recovery, Slowdown

_RESET = "stop the GPU's processes and reset it (`nvidia-smi -r -i {}`)."
_REBOOT = "drain the node and reboot it."
# For each action, what the driver asks for and how to do it.
_ACTIONS = {
    Recovery.RESET: ("a reset", f"{_RESET} If that is refused, reboot the node."),
    Recovery.REBOOT: ("a reboot of the node", _REBOOT),
    Recovery.DRAIN_PEER_TRAFFIC: (
        "an end to its peer traffic",
        "stop the jobs that use it with other GPUs, and check it again.",
    ),
    Recovery.DRAIN_AND_RESET: ("a drain and a reset", f"drain the node, {_RESET}"),
    Recovery.RECOVER_IMEX: (
        "a recovery of its IMEX domain",
        "drain the node, and restart nvidia-imex on the hosts of its domain.",
    ),
    Recovery.BUS_RESET: ("a reset of its PCIe bus", _REBOOT),
    Recovery.OTHER: ("a recovery", "do what `nvidia-smi -q` gives under GPU Recovery Action."),
}
# The most telling first, each with what to check.
SLOWDOWNS = {
    Slowdown.POWER_BRAKE: ("the power brake", "power supplies and their cables"),
    Slowdown.THERMAL: ("a hardware thermal slowdown", "cooling"),
    Slowdown.HARDWARE: ("a hardware slowdown", "cooling and the power supplies"),
    Slowdown.SOFTWARE_THERMAL: ("a software thermal slowdown", "cooling"),
}


class DriverUnreachable(Defect, frozen=True, kw_only=True):
    """A driver is installed, but NVML cannot talk to it.

    The library and the kernel module differ in version, or GPU device nodes exist and NVML fails.
    Recreate the container; on the host, reload the driver or reboot.

    It does not fire on a host without GPUs, or in a container that was given none.
    """

    kind = Kind(
        "driver-unreachable",
        Effect.BREAKS,
        "The GPU driver does not answer, so no GPU can be reached.",
        remedy="Recreate the container; on the host, reload the driver or reboot.",
        ticket=Ticket(
            f"Please recreate our container or reload the driver, {OTHER_NODE}.",
            "nvidia-smi",
            "it fails, and lists no GPU",
        ),
        part=Part.HOST,
    )

    answer: str

    def describe(self, alike: Sequence["DriverUnreachable"], scene: Scene) -> Fault:
        return Fault((), self.answer)


class GpuLost(Defect, frozen=True, kw_only=True):
    """The driver counts a GPU that it can no longer reach.

    Drain the node. For a GPU outside the set this is only a warning.
    """

    kind = Kind(
        "gpu-lost",
        Effect.BREAKS,
        "The driver has lost $gpus.",
        cost="No job can use it.",
        remedy="Drain the node, look for Xid errors in `dmesg`, and reboot it.",
        ticket=Ticket(
            f"Please reboot the node and have $gpus inspected, {OTHER_NODE}.",
            "nvidia-smi",
            "it gives an error for $gpus",
        ),
    )
    is_told_outside = True

    answer: str

    def describe(self, alike: Sequence["GpuLost"], scene: Scene) -> Fault:
        answers = listed(dict.fromkeys(each.answer for each in alike))
        return Fault(at_fault(alike), f"NVML cannot reach it ({answers}).")


class GpuMissing(Defect, frozen=True, kw_only=True):
    """The GPUs are built on a board of eight or four, and the driver lists fewer.

    It is an error if something shows that a GPU was lost: a bare-metal host has too few on its PCI
    bus, or the log has a fatal Xid or a failed start for the one that is not listed. Drain the node
    and power-cycle it. With seven GPUs and no such sign, the verdict is unknown. So it is for three
    bridged pairs of server cards beside one that has no link, and for any card that is on the bus
    and has a device file, but is not listed.

    It does not fire where the GPUs are a share of the board. That shows in `--gpus`, in `--count`,
    in a baseline, in `CUDA_VISIBLE_DEVICES`, in Slurm's count, or in a container's device files.
    Nor does it fire on six GPUs or fewer, where nothing hints at a loss.
    """

    kind = Kind(
        "gpu-missing",
        Effect.BREAKS,
        "The host has lost a GPU of its board.",
        cost="A job that needs the whole board cannot start.",
        remedy=f"{FOR_ADMINISTRATOR} drain the node, look for Xid and RmInitAdapter errors in "
        "`dmesg`, and power-cycle it.",
        ticket=Ticket(
            f"Please tell us why the board is not whole. If a GPU has failed, restore it, "
            f"{OTHER_NODE}.",
            "nvidia-smi -L",
            "on the host, it lists fewer GPUs than the board was built with",
        ),
        part=Part.EMPTY_SLOT,
    )

    built: int
    on_bus: int | None = None  # on bare metal, where that is too few
    event: Event | None = None  # a fatal error of a GPU that is not listed

    @property
    def effect(self) -> Effect:
        return super().effect if self.on_bus or self.event else Effect.UNKNOWN

    @property
    def is_told_outside(self) -> bool:
        return self.effect != Effect.UNKNOWN

    def describe(self, alike: Sequence["GpuMissing"], scene: Scene) -> Fault:
        listed_count = len(scene.reading.gpus)
        count = (
            f"The driver lists {counted(listed_count, 'GPU')}, and such a machine has {self.built}."
        )
        if self.on_bus:
            return Fault((), f"Its PCI bus has {self.on_bus} GPUs, and should have {self.built}.")
        if self.event:
            return Fault((), f"{count} {quoted([self.event])}")
        are_listed = "is listed" if listed_count == 1 else "are listed"
        headline = f"Only {listed_count} of the {self.built} GPUs of such a machine {are_listed}."
        return Fault(
            (),
            count,
            f"If you asked for {listed_count}, add `--count {listed_count}`. Otherwise ask the "
            "host's administrator where the rest are.",
            headline=headline,
            doubt=Undecided("Nothing shows whether a GPU has failed, or was withheld."),
        )


class NeedsReset(Defect, frozen=True, kw_only=True):
    """The driver asks for a reset, a reboot or a drain, or a call answers "reset required".

    Do what the driver asks for. Until then, the GPU's links are not judged. For a GPU outside the
    set this is only a warning.
    """

    kind = Kind(
        "gpu-needs-reset",
        Effect.BREAKS,
        "A fault on $gpus needs a reset.",
        cost="Jobs that use it can crash or hang until that is done.",
        remedy="Drain the node and reset the GPU.",
        ticket=Ticket(
            f"Please carry out the recovery that the driver asks for on $gpus, {OTHER_NODE}.",
            "nvidia-smi -q",
            'for $gpus, it gives a GPU Recovery Action, or fields that say "GPU requires reset"',
        ),
    )
    is_told_outside = True

    action: Recovery

    @property
    def variety(self) -> Hashable:
        return self.action

    def describe(self, alike: Sequence["NeedsReset"], scene: Scene) -> Fault:
        what, how = _ACTIONS[self.action]
        return Fault(
            at_fault(alike),
            f"The driver asks for {what}.",
            f"{FOR_ADMINISTRATOR} {how.format(_indices(alike))}",
            headline=f"A fault on $gpus needs {what}.",
        )


class MemoryErrors(Defect, frozen=True, kw_only=True):
    """A GPU has had uncorrectable memory errors, or a row remap has failed or is pending.

    Errors count from when the driver was loaded. Reset the GPU, and replace it if they return or if
    a remap has failed. For a GPU outside the set this is only a warning.

    It does not fire on correctable errors, on old errors whose rows were remapped, or on cards
    without ECC.
    """

    kind = Kind(
        "gpu-memory-errors",
        Effect.BREAKS,
        "The memory of $gpus has a fault.",
        cost="A job that touches the bad memory is killed.",
        remedy="Drain the node and reset the GPU. If it recurs, replace it.",
        ticket=Ticket(
            f"Please reset $gpus and replace what stays faulty, {OTHER_NODE}.",
            "nvidia-smi -q -d ECC,ROW_REMAPPER",
            "for $gpus, it shows uncorrectable errors, or a remapping that is pending or has "
            "failed",
        ),
    )
    is_told_outside = True

    errors: int
    is_remap_pending: bool
    has_remap_failed: bool

    @property
    def variety(self) -> Hashable:
        return self.errors, self.is_remap_pending, self.has_remap_failed

    def describe(self, alike: Sequence["MemoryErrors"], scene: Scene) -> Fault:
        signs, then = [], f"{_RESET.format(_indices(alike))} If it recurs, replace it."
        if self.errors:
            errors = counted(self.errors, "uncorrectable memory error")
            signs.append(f"It has had {errors} since the driver was loaded.")
        if self.is_remap_pending:
            signs.append("Bad memory is waiting to be remapped.")
        if self.has_remap_failed:
            signs.append("Remapping a bad memory row has failed.")
            then = "and have the GPU replaced."
        return Fault(
            at_fault(alike), " ".join(signs), f"{FOR_ADMINISTRATOR} drain the node, {then}"
        )


class Throttled(Defect, frozen=True, kw_only=True):
    """A hardware, thermal or power-brake slowdown is cutting a GPU's clocks.

    A collective runs at the pace of its slowest GPU. Check the cooling and, for the power brake,
    the power supplies and their cables. It is only a warning for the driver's own mild thermal
    slowdown, for one that a log reports from the past, and for a pasted "HW Slowdown" that neither
    a cause nor a low clock confirms.

    It does not fire on idle clocks, on the software power cap, on application clocks, on a flag
    that is gone at a second reading, or on time that was spent slowed down in the past.
    """

    kind = Kind(
        "gpu-throttled",
        Effect.SLOWS,
        "The clocks of $gpus are cut.",
        cost="A job of several GPUs runs at the pace of the slowest.",
        remedy="Check the cooling and the power supplies.",
        ticket=Ticket(
            f"Please check the cooling and the power supply of $gpus, {OTHER_NODE}.",
            "nvidia-smi -q -d PERFORMANCE",
            'for $gpus, a hardware or thermal slowdown is "Active"',
        ),
    )

    cause: Slowdown

    @property
    def variety(self) -> Hashable:
        return self.cause

    def describe(self, alike: Sequence["Throttled"], scene: Scene) -> Fault:
        what, where = SLOWDOWNS[self.cause]
        return Fault(
            at_fault(alike),
            "The driver reports it as active.",
            f"{FOR_ADMINISTRATOR} check the {where}.",
            headline=f"The clocks of $gpus are cut by {what}.",
        )


def _indices(defects: Sequence[Defect]) -> str:
    return ",".join(map(str, at_fault(defects)))
