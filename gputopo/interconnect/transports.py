"""Whether NCCL, by its own log, uses the fast paths that the machine has."""

from collections.abc import Iterator

from gputopo.defects import Defect
from gputopo.defects.transports import Detour, Sockets
from gputopo.hardware.nccl import disables_nvlink
from gputopo.interconnect.routes import Routes
from gputopo.jobs import Job, signs
from gputopo.jobs.transports import is_on_one_host, uses_sockets_between_hosts
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu
from gputopo.reading.host import HostFacts
from gputopo.reading.nccl import NETWORK_TRANSPORTS, Connections, LoggedGpu, NcclJob, Transport


def transport_defects(routes: Routes, run: Job | None) -> Iterator[Defect]:
    reading = routes.reading
    if (job := reading.nccl) is None:
        return
    if not settings_against_nvlink(reading) and not any(routes.refused.values()):
        yield from (Detour(gpus=gpus, connections=each) for each, gpus in detours(routes, job))
    never_connected = run and run.failure and run.failure.sign is signs.WRONG_INTERFACE
    if uses_sockets_between_hosts(job) and not never_connected:
        ports = [nic for nic in reading.nics if nic.active and nic.link_layer == "InfiniBand"]
        yield Sockets(idle_ports=len(ports) or job.infiniband_ports)


def settings_against_nvlink(reading: Reading) -> dict[str, str]:
    job, facts = reading.nccl or NcclJob(), reading.host_facts or HostFacts()
    settings = (*facts.variables, *job.settings)
    return {name: value for name, value in settings if disables_nvlink(name, value)}


def should_be_linked(routes: Routes, a: Gpu | None, b: Gpu | None) -> bool | None:
    """Whether NVLink joins two GPUs of one host. None for a GPU means any of them."""
    job = routes.reading.nccl
    if a and b and a is not b and (seen := routes.reading.between(a, b).linked) is not None:
        return seen
    seen_pairs = {link.linked for link in routes.reading.links_among(routes.gpus)}
    if len(seen_pairs) == 1 and None not in seen_pairs:
        return seen_pairs.pop()
    models = [routes.model(gpu) for gpu in routes.gpus]
    is_wired = bool(models) and all(model.switch or model.full_mesh for model in models)
    return True if False not in seen_pairs and (is_wired or (job and job.has_nvls)) else None


def detours(routes: Routes, job: NcclJob) -> list[tuple[Connections, tuple[int, ...]]]:
    """The connections that avoid an NVLink, each with its GPUs where they are known."""
    inside = [Transport.SHARED_MEMORY, *(NETWORK_TRANSPORTS if is_on_one_host(job) else ())]
    found: list[tuple[Connections, tuple[int, ...]]] = []
    for connections in job.by(*inside):
        for ends in connections.devices:
            a, b = (_gpu(routes, job, device) for device in ends)
            if should_be_linked(routes, a, b):
                found.append((connections, (a.index, b.index) if a and b and a is not b else ()))
    return found


def shows_nvlink(routes: Routes, job: NcclJob) -> bool:
    """Whether the log settles that NVLink joins the GPUs of each host."""
    inside = job.by(Transport.P2P, Transport.SHARED_MEMORY)
    reads = all(_is_over_nvlink(job, each) for each in inside)
    seen = {device for each in inside for ends in each.devices for device in ends}
    covers_a_host = (
        len({d.pci if d.index is None else d.index for d in seen}) * job.host_count
        >= job.rank_count
    )
    return bool(inside) and (
        (reads and covers_a_host)
        or job.has_nvlink_between_hosts
        or should_be_linked(routes, None, None) is True
    )


def pairs_on_nvlink(routes: Routes) -> set[frozenset[int]]:
    """Those between which the log shows NCCL using NVLink."""
    if (job := routes.reading.nccl) is None:
        return set()
    ends = (ends for each in job.connections if _is_over_nvlink(job, each) for ends in each.devices)
    pairs = ([_gpu(routes, job, device) for device in pair] for pair in ends)
    return {frozenset((a.index, b.index)) for a, b in pairs if a and b and a is not b}


def _is_over_nvlink(job: NcclJob, connections: Connections) -> bool:
    """Unless it is told to, NCCL reads from a peer, and does not write to it, only over NVLink."""
    is_read = connections.transport == Transport.P2P and "/read" in connections.via.lower()
    return is_read and job.setting("NCCL_P2P_READ_ENABLE") is None


def gpus_of(routes: Routes, job: NcclJob) -> list[Gpu]:
    """Those of this host that the log shows a rank on."""
    return list(dict.fromkeys(filter(None, (_gpu(routes, job, r.device) for r in job.ranks))))


def _gpu(routes: Routes, job: NcclJob, device: LoggedGpu) -> Gpu | None:
    """The hosts of a job are taken to be alike."""
    if device.pci and all(gpu.pci for gpu in routes.gpus):
        return next((gpu for gpu in routes.gpus if gpu.pci == device.pci), None)
    if device.index is not None:
        return routes.reading.gpus_by_index.get(device.index)
    addresses = sorted({rank.device.pci or "" for rank in job.ranks})
    is_whole_host = len(addresses) == len(routes.gpus) and device.pci in addresses
    return routes.gpus[addresses.index(device.pci or "")] if is_whole_host else None
