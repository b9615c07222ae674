"""Sets aside the errors that did not end a job, and those that only follow from its end."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec.structs import replace

from gputopo.jobs import signs
from gputopo.jobs.members import Roster
from gputopo.jobs.signs import Sign, Tier, sign_of, tier_of
from gputopo.reading.job import Clue

EXITS = (signs.WORKER_EXIT, signs.JOB_EXIT)
_KILLS = (signs.TIME_LIMIT, signs.PREEMPTED, signs.NODE_FAILURE)
_BROKEN = (signs.ECHO, signs.LOST_PEER)
_START_UPS = (signs.STALLED, signs.ENGINE_STALLED)


def live(clues: Sequence[Clue], finished: Set[int]) -> list[Clue]:
    """Often only one host prints the progress, and its end is then that of the others too."""
    left = [clue for clue in clues if not clue.is_survived]
    fatal = {sign_of(clue.sign) for clue in left if clue.is_fatal}
    has_restarted = signs.WORKER_EXIT in fatal and fatal.isdisjoint([signs.JOB_EXIT, *_KILLS])
    if not finished or (fatal and not has_restarted):
        return left
    return [
        clue
        for clue in left
        if clue.stream in finished or (tier_of(clue) <= Tier.STATED and not has_restarted)
    ]


def without_incidents(clues: Sequence[Clue], used_nics: Sequence[str]) -> list[Clue]:
    """A port can flap, and a program can catch an exception, where no progress is printed."""
    errors = [clue for clue in clues if tier_of(clue) < Tier.WARNING]
    others = {sign_of(clue.sign) for clue in errors} - {signs.NIC_FAULT}
    has_traffic_failed = any(s.tier in (Tier.ROUTE, Tier.TIMEOUT) or s in _BROKEN for s in others)
    is_beside_another_cause = bool(others) and not has_traffic_failed
    has_transfer_failed = any(tier_of(clue) == Tier.ROUTE for clue in errors)
    returns = {(c.host, c.nic): c.count for c in clues if c.sign == signs.PORT_UP.code}
    has_cause = any(c.is_fatal and tier_of(c) in (Tier.ROUTE, Tier.STOPPED) for c in errors)
    ended = {clue.stream for clue in errors if sign_of(clue.sign) in EXITS}

    def is_incident(clue: Clue) -> bool:
        if clue.sign == signs.NIC_FAULT.code:
            is_unused = bool(clue.nic and used_nics) and clue.nic not in used_nics
            is_up_again = returns.get((clue.host, clue.nic), 0) >= clue.count
            is_harmless = not has_transfer_failed if is_up_again else is_beside_another_cause
            return is_unused or is_harmless
        may_be_caught = sign_of(clue.sign) in signs.MAY_BE_CAUGHT and not clue.is_fatal
        return may_be_caught and has_cause and clue.stream not in ended

    return [clue for clue in clues if not is_incident(clue)]


def without_aftermath(errors: Sequence[Clue], members: Roster) -> list[Clue]:
    """A scheduler's kill breaks connections, and a scheduler cleans up after a failure."""
    kills = _first_lines(errors, lambda sign: sign in _KILLS)
    cancellations = _first_lines(errors, lambda sign: sign is signs.CANCELLED)

    def is_aftermath(clue: Clue) -> bool:
        line, is_breakage = clue.line or 0, tier_of(clue) in (Tier.DEATH, Tier.ROUTE)
        if clue.stream in kills:
            return line > kills[clue.stream] and tier_of(clue) > Tier.HARDWARE
        return is_breakage and (bool(kills) or line > cancellations.get(clue.stream, line))

    left = _with_dead_peers([clue for clue in errors if not is_aftermath(clue)], members)
    seen = {sign_of(clue.sign) for clue in left}
    dropped: set[Sign] = set()
    if seen & {signs.TIMEOUT, signs.WATCHDOG_STUCK}:  # it had hung before it was stopped
        dropped |= {signs.TIME_LIMIT, signs.CANCELLED, signs.TEST_LOST_PEER}
    if signs.WORKER_EXIT in seen:
        dropped.add(signs.CANCELLED)
    if any(sign.tier == Tier.ECHO for sign in seen) and not kills:
        dropped.update(_START_UPS)
    elif not seen.isdisjoint(_START_UPS):
        dropped |= {signs.TIME_LIMIT, signs.CANCELLED}
    return [clue for clue in left if sign_of(clue.sign) not in dropped]


def _first_lines(clues: Sequence[Clue], fits: Callable[[Sign], bool]) -> dict[int, int]:
    return {clue.stream: clue.line or 0 for clue in reversed(clues) if fits(sign_of(clue.sign))}


def _with_dead_peers(errors: Sequence[Clue], members: Roster) -> list[Clue]:
    """A transfer also gets no answer from a peer that has ended, or that gave up first."""
    seen: dict[str | None, set[Sign]] = defaultdict(set)
    timeouts: dict[tuple[str | None, int], int] = {}
    for clue in errors:
        seen[clue.host].add(sign_of(clue.sign))
        if clue.sign == signs.TIMEOUT.code:
            timeouts.setdefault((clue.host, clue.stream), clue.line or 0)

    def is_dead(clue: Clue) -> bool:
        peer, line = members.host_at(clue.peer), clue.line or 0
        if peer is None or not seen[peer]:
            return False
        has_outlived = signs.CANCELLED in seen[peer] and not seen[clue.host].isdisjoint(EXITS)
        has_only_ended = seen[peer] <= {*EXITS, signs.CANCELLED} and not has_outlived
        return has_only_ended or timeouts.get((peer, clue.stream), line) < line

    return [
        replace(clue, sign=signs.LOST_PEER.code)
        if tier_of(clue) == Tier.ROUTE and is_dead(clue)
        else clue
        for clue in errors
    ]
