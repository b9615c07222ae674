"""Says in one sentence why a job failed, and what to do next."""

from string import Template

from gputopo.jobs import Failure, Job, Outcome, signs
from gputopo.jobs.signs import Blames, Cause
from gputopo.prose import listed
from gputopo.reading import ranges

_MOST_NAMED = 3
_SUBJECTS = {
    Cause.MACHINE: "The machine",
    Cause.NETWORK: "The network",
    Cause.SETUP: "The set-up",
    Cause.PROGRAM: "The program",
    Cause.SCHEDULER: "The scheduler",
}
_MAY_BE_THE_INTERCONNECT = (signs.ENGINE_STALLED, signs.CANNOT_CONNECT, signs.REJECTED)
_ANYONE = {Blames.COMMON_END: "a peer", Blames.NAMED: "some ranks"}


def sentence(job: Job, failure: Failure) -> str:
    sign = failure.sign
    nics = listed(dict.fromkeys(filter(None, (clue.nic for clue in failure.proof))))
    what = Template(sign.says).substitute(who=_who(failure), nic=nics or "a NIC")
    if sign.cause == Cause.UNKNOWN:
        ended = "hung" if job.outcome == Outcome.HUNG else "failed"
        opening = "The job may have hung" if sign is signs.STALLED else f"The job {ended}"
        return f"{opening}, and the log does not show why: {what}."
    is_open = sign.blames_the_machine or sign in _MAY_BE_THE_INTERCONNECT
    verdict = "is the cause" if failure.is_certain else "is the likely cause"
    return (
        f"{_SUBJECTS[sign.cause]} {verdict}{'' if is_open else ', not the interconnect'}: {what}."
    )


def next_step(job: Job, failure: Failure) -> str:
    interface = job.members.shared_interface(failure.hosts) or "NAME"
    pairs = ((clue.host, job.members.host_at(clue.peer)) for clue in failure.proof)
    ends = next((listed(pair) for pair in pairs if all(pair)), "the two ends")
    return Template(failure.sign.next_step).substitute(interface=interface, ends=ends)


def _who(failure: Failure) -> str:
    ranks, hosts, blames = failure.ranks, failure.hosts, failure.sign.blames
    where = f"{len(hosts):,} hosts" if len(hosts) > _MOST_NAMED else listed(hosts)
    if not ranks or failure.sign is signs.SILENT_HOST:
        is_process = blames == Blames.PROCESS and failure.sign.cause != Cause.MACHINE
        if is_process:
            return f"a process{where and f' on {where}'}"
        return where or (
            "a host" if failure.sign.cause == Cause.MACHINE else _ANYONE.get(blames, "a host")
        )
    numbers = (ranges.compress(ranks) or "") if len(ranks) > _MOST_NAMED else listed(ranks)
    if len(numbers) > 40:
        return f"{len(ranks):,} ranks{where and f' on {where}'}"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {numbers}{f' on {where}' if where else ''}"
