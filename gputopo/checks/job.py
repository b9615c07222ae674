"""Words what a job's logs show."""

from collections import defaultdict

from gputopo.checks.findings import Evidence, JobReport
from gputopo.checks.logged import UNEXPLAINED_ERROR
from gputopo.checks.rule import MEASURE, CheckRequest, Note, NotTested, Outcomes
from gputopo.defects import Undecided
from gputopo.defects.logged import quoted
from gputopo.jobs import Failure, Job, signs
from gputopo.jobs.echoes import EXITS
from gputopo.jobs.wording import next_step, sentence
from gputopo.prose import listed
from gputopo.reading.job import Clue

_MOST_QUOTED = 3


def job_report(job: Job) -> JobReport:
    if (failure := job.failure) is None:
        return JobReport(outcome=job.outcome, cause=None, ranks=(), hosts=(), evidence=())
    return JobReport(
        outcome=job.outcome,
        cause=failure.sign.cause,
        ranks=failure.ranks,
        hosts=failure.hosts,
        evidence=tuple(Evidence(file=c.file, line=c.line, text=c.text) for c in failure.quoted),
        headline=sentence(job, failure),
        blames_the_machine=failure.sign.blames_the_machine,
        echoes=_echoes(failure),
        next_step=next_step(job, failure),
    )


def job_remarks(request: CheckRequest) -> Outcomes:
    if (job := request.machine.job) is None:
        return
    if job.failure:
        for sign in dict.fromkeys(clue.sign for clue in job.survived):
            if signs.sign_of(sign).is_of_hardware:
                alike = [clue for clue in job.survived if clue.sign == sign]
                yield Note(f"This error did not end the job, but look into it. {quoted(alike)}")
        yield NotTested("the machines themselves (run `gputopo check --measure` on each)")
        return
    by_sign = defaultdict(list)
    for clue in job.survived:
        by_sign[clue.sign, clue.is_survived].append(clue)
    doubts = {(clue.sign, clue.is_survived) for clue in job.doubts}
    gravest = sorted(by_sign, key=lambda key: (key not in doubts, signs.sign_of(key[0]).tier))
    for sign, is_survived in gravest[:_MOST_QUOTED]:
        what = "The job went on after an error" if is_survived else "The job had a warning"
        text = f"{what}. {quoted(by_sign[sign, is_survived])}"
        yield (
            Undecided(text, MEASURE, UNEXPLAINED_ERROR)
            if (sign, is_survived) in doubts
            else Note(text)
        )


def _echoes(failure: Failure) -> str:
    if not failure.echoes:
        return ""
    kinds = listed(dict.fromkeys(map(_kind, failure.echoes)))
    if failure.sign.cause == signs.Cause.UNKNOWN:
        return f"The {kinds} are only echoes of a failure elsewhere."
    return f"The log's {kinds} only follow from this."


def _kind(clue: Clue) -> str:
    sign = signs.sign_of(clue.sign)
    if sign.hangs:
        return "timeouts"
    if sign is signs.LOST_PEER or sign.tier == signs.Tier.ROUTE:
        return "connection errors"
    is_exit = sign in EXITS or sign.tier == signs.Tier.STOPPED
    return "exit reports" if is_exit else "other errors"
