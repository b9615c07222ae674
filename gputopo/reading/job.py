"""What the logs of a job say of its processes, and of how they ended."""

from gputopo.reading.base import Count, Index, Record

DEFAULT_GROUP = "0"  # of all the ranks


class Call(Record, frozen=True, kw_only=True):
    """One collective of one rank."""

    group: str | None  # PyTorch's name for the process group, which all its ranks share
    number: Count | None  # in the group's sequence; a send or a receive has none
    operation: str | None = None
    size: str | None = None
    is_pending: bool = True


class Clue(Record, frozen=True, kw_only=True):
    """A line that fits a sign. The first stands for its repeats by the same process."""

    sign: str  # the code of one of `jobs.signs`
    text: str
    file: str | None = None
    line: Count | None = None
    stream: Index = 0  # a file, or one task's lines in it. Only those of one have an order.
    rank: Index | None = None  # in the whole job, of the process that wrote it
    host: str | None = None
    peer: str | None = None  # another host that it names, or the address of one
    named_ranks: tuple[Index, ...] = ()
    nic: str | None = None
    call: Call | None = None
    count: Count = 1
    is_fatal: bool = False  # to its process
    is_survived: bool = False  # its stream shows that the job went on


class LogStream(Record, frozen=True, kw_only=True):
    hosts: tuple[str, ...] = ()
    has_finished: bool = False


class Interface(Record, frozen=True, kw_only=True):
    """One that NCCL chose for its sockets."""

    host: str
    name: str
    address: str


class JobLog(Record, frozen=True, kw_only=True):
    clues: tuple[Clue, ...] = ()
    streams: tuple[LogStream, ...] = ()
    rank_count: Count = 0  # zero if the log does not show it
    ranks: tuple[tuple[Index, str | None], ...] = ()  # those that it shows, each with its host
    interfaces: tuple[Interface, ...] = ()
    is_abridged: bool = False  # Ray leaves out the lines that workers repeat
