"""Rules on the paths that NCCL takes, by its debug log and its settings."""

from itertools import combinations

from gputopo.checks.rule import RUN_WITH_DEBUG_LOG, CheckRequest, Note, Outcomes, rule
from gputopo.defects import Actor, Effect, Fault, Kind, Undecided
from gputopo.interconnect.transports import (
    detours,
    settings_against_nvlink,
    should_be_linked,
)
from gputopo.jobs.transports import shows_no_connection_between_hosts
from gputopo.prose import describe_job, listed
from gputopo.reading.measurement import FAULT_STATUSES


@rule(
    Kind(
        "nccl-env-disables-nvlink",
        Effect.MAY_BE_MEANT,
        "An NCCL setting keeps NCCL off $link.",
        cost="Collectives run at a fraction of their speed.",
    )
)
def nccl_env_disables_nvlink(request: CheckRequest) -> Outcomes:
    """`NCCL_P2P_DISABLE=1` or `NCCL_P2P_LEVEL=LOC` keeps NCCL off NVLinks that work.

    The setting is read from the environment, NCCL's configuration files or its debug log. It is
    often left over from another machine. Unset it.

    It does not fire on `NCCL_P2P_DISABLE=0`, on `NCCL_P2P_LEVEL=NVL`, or where peer copies were
    measured to corrupt data or hang.
    """
    settings, machine, job = (
        settings_against_nvlink(request.reading),
        request.machine,
        request.reading.nccl,
    )
    if not settings or any(m.status in FAULT_STATUSES for m in request.measurements):
        return
    has_nvlink = any(route.cabled and route.usable for route in machine.routes_among(request.gpus))
    if job and not any(machine.refused.values()):
        pairs = list(combinations(request.shown_gpus, 2))
        has_nvlink |= any(should_be_linked(machine, a, b) for a, b in pairs) or bool(
            detours(machine, job)
        )
    if has_nvlink:
        yield Fault(
            request.gpus,
            f"With {_spelled(settings)}, NCCL does not use {request.words.link}.",
            f"Unset {listed(settings)}, also in ~/.nccl.conf and /etc/nccl.conf.",
            Actor.JOB,
            headline=f"{_spelled(settings)} keeps NCCL off $link.",
        )
    elif job:
        yield Note(f"With {_spelled(settings)}, NCCL uses no peer access.")


def _spelled(settings: dict[str, str]) -> str:
    return listed(f"{name}={value}" for name, value in settings.items())


def debug_log_remarks(request: CheckRequest) -> Outcomes:
    if (job := request.reading.nccl) is None:
        return
    yield Note(describe_job(job))
    if shows_no_connection_between_hosts(job) and not request.is_of_a_failed_job:
        yield Undecided(
            "The log shows no connection between its hosts.",
            RUN_WITH_DEBUG_LOG,
            "Cannot tell how NCCL connects the hosts.",
        )
