"""Says what is open about the rate that perftest or osu_bw reached."""

from gputopo.checks.rule import CheckRequest, Note, NotTested, Outcomes
from gputopo.defects import Undecided
from gputopo.interconnect.throughput import fills, is_normal_inside_a_host, port_gb_per_s
from gputopo.prose import byte_size, counted, describe_throughput, listed

_FASTEST_PORT, _FASTEST_USUAL_PORT = 100, 50  # GB/s


def throughput_remarks(request: CheckRequest) -> Outcomes:
    reading = request.reading
    if reading.network and not (reading.spans_hosts or reading.throughputs):
        yield Note("--network was not used, since the input has no rate between hosts.")
    states = [nic.active for nic in reading.nics if nic.active is not None]
    if states and not reading.is_probed and not all(states):
        down = listed(nic for nic in reading.nics if nic.active is False)
        said = f"Of {counted(len(states), 'port')} in the input, these are down: {down}."
        yield Undecided(said, "ibstat", said) if reading.network and not any(states) else Note(said)
    for figure in reading.throughputs:
        said, port = describe_throughput(figure), port_gb_per_s(reading, figure)
        if port and fills(figure, port):
            yield Note(f"{said}, which is normal for a port of {8 * port:g} Gbit/s.")
        elif not port and is_normal_inside_a_host(reading, figure):
            yield Note(f"{said}, which is normal for two such GPUs of one host.")
        elif not port and fills(figure, _FASTEST_PORT) and not figure.may_be_one_host:
            yield Note(f"{said}, which is normal for any port.")
        elif not figure.is_judged:
            yield Undecided(
                f"Its messages have only {byte_size(figure.size_bytes)}. Use 1 MiB or more.",
                headline=f"{said}, with messages too small to judge.",
                command="osu_bw" if figure.may_be_one_host else "ib_write_bw --all --report_gbits",
            )
        elif port:
            continue  # it is a finding
        elif fills(figure, _FASTEST_USUAL_PORT) and not is_of_the_network_only(request):
            yield Note(f"{said}, which is normal for a port of {8 * _FASTEST_USUAL_PORT} Gbit/s.")
            yield NotTested("whether the NICs should be faster than that (add --network)")
        else:
            is_unnamed = figure.may_be_one_host and not any(gpu.name for gpu in reading.gpus)
            inside = " If it ran in one host, name the GPUs with --model." if is_unnamed else ""
            yield Undecided(
                "Whether that is normal depends on the NIC, which the input does not show. Add the "
                f"output of `ibstat`, or state it as in --network 1x400.{inside}",
                "ibstat",
                f"{said}, and what to expect is unknown.",
                names_command=True,
            )


def is_of_the_network_only(request: CheckRequest) -> bool:
    """Such an input raises no question about the links between GPUs."""
    reading = request.reading
    has_paths = any(link.kind for link in reading.links)
    shows_gpus = has_paths or reading.measurements or reading.nccl or reading.is_probed
    return bool(reading.throughputs) and not shows_gpus and not (request.require or request.count)
