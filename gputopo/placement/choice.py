"""A chosen set, with its reason, its score and what each of its ranks should use."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from gputopo.defects import Effect, in_brief
from gputopo.defects.fabric import TrafficRefused
from gputopo.defects.pairing import LinksAbsent
from gputopo.errors import GputopoError
from gputopo.interconnect.islands import Pairing
from gputopo.placement.environment import environment
from gputopo.placement.pool import Members, Pool
from gputopo.placement.ranks import Rank, ranks_on
from gputopo.placement.score import score
from gputopo.prose import counted, listed
from gputopo.reading.base import Record, json_text
from gputopo.reading.devices import Gpu
from gputopo.reading.links import PCIE_LEVELS


class Choice(Record, frozen=True, kw_only=True):
    """A set of GPUs that `select()` chose.

    Attributes:
        gpus: The GPUs, in the order of the ranks.
        pairing: How well they are linked.
        reason: Why this set was chosen, in words.
        score: For a sound set, the expected GB/s of a large all-reduce. It is under -100 if the
            set cannot be judged, and under -200 if it is faulty. Sets of one size can be compared
            across machines.
        env: The variables that give a process these GPUs, in this order.
        ranks: What each process of the job should use.
        sample_name: The name of the sample or the build, if it is not a real machine.
    """

    gpus: tuple[Gpu, ...]
    pairing: Pairing
    reason: str
    score: float
    env: dict[str, str]
    ranks: tuple[Rank, ...] = ()
    sample_name: str | None = None

    def to_json(self) -> str:
        """What `gputopo select --json` prints."""
        ranks = [
            asdict(rank) | {"gpu": rank.gpu.index, "nic": rank.nic and str(rank.nic)}
            for rank in self.ranks
        ]
        return json_text(asdict(self) | {"gpus": [gpu.index for gpu in self.gpus], "ranks": ranks})


class NoFitError(GputopoError):
    """No set of the available GPUs is what was asked for.

    Attributes:
        asked: The request, in words.
        best: The nearest `Choice` that there is, or None.
    """

    def __init__(self, message: str, asked: str = "", best: Choice | None = None) -> None:
        super().__init__(message)
        self.asked = asked
        self.best = best


class FitUnknownError(NoFitError):
    """No set is known to fit: there is no GPU, or the input hides what was required."""


def describe(pool: Pool, order: Members, remarks: Sequence[str]) -> Choice:
    members = tuple(sorted(order))
    pairing = pool.machine.pairing(pool.named(members))
    return Choice(
        gpus=pool.named(order),
        pairing=pairing,
        reason=" ".join([*_reasons(pool, members, pairing), *remarks]),
        env=environment(pool.machine.reading, pool.named(order)),
        score=score(pool, members),
        ranks=ranks_on(pool.machine, pool.named(order)),
        sample_name=pool.machine.reading.sample_name,
    )


def _reasons(pool: Pool, members: Members, pairing: Pairing) -> Iterator[str]:
    gpus, reading, link = pool.named(members), pool.machine.reading, pool.machine.words.link
    rings = pool.machine.rings(pool.indices(members))
    islands = pool.islands(members)
    if pairing == Pairing.SINGLE:
        split = next((pair for pair in pool.free_pairs if members[0] in pair), None)
        yield (
            f"It splits the pair {listed(pool.named(split))}."
            if split
            else "It splits no free pair."
        )
    elif pairing == Pairing.UNKNOWN:
        yield "The input does not show whether these are linked; they are the closest on PCIe."
    elif len(islands) == 1 and len(gpus) == 2:
        yield f"They are {link}-paired ({reading.between(*gpus).label})."
    elif len(islands) == 1:
        how = f"Every pair is linked by {link}" if pairing == Pairing.FULL else f"{link} joins them"
        yield f"{how}; the links carry {counted(rings, 'one-way ring') if rings else 'no ring'}."
    else:
        levels = {each.kind for each in reading.links_among(gpus)}
        farthest = next((f" ({level})" for level in reversed(PCIE_LEVELS) if level in levels), "")
        if any(each.kind == TrafficRefused.kind for each in pool.assess(members).defects):
            yield f"Some {link} cables between them cannot be used, so PCIe{farthest} stands in."
        elif pairing == Pairing.NONE:
            yield f"No {link} joins them, so traffic uses PCIe{farthest}."
        else:
            groups = listed("+".join(str(gpu.index) for gpu in pool.named(i)) for i in islands)
            yield f"They form the islands {groups}, with PCIe between them{farthest}."
    assessment, words = pool.assess_for_job(members), pool.machine.words
    if faults := assessment.with_effect(Effect.SLOWS):
        yield "`gputopo check` fails this set, and no better one is free."
        yield from in_brief(faults, words)
    yield from assessment.doubts
    told = {LinksAbsent.kind, *(each.kind for each in faults)}  # the first by the opening sentence
    others = pool.assess(members).with_effect(Effect.MAY_BE_MEANT)
    if others := [each for each in others if each.kind not in told]:
        yield "`gputopo check` has more to say of them."
        yield from in_brief(others, words)
