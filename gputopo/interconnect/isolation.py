"""Says why a GPU has no link to the others of a set, and whether that is a defect.

When a GPU has no link to any other GPU of the set, the first case that fits gives the result. None
applies if `nvlink-down` or `fabric-not-ready` already gives the cause, or if the GPU is in MIG
mode, or may be the partner of one that is.

- A model without NVLink gets no finding. Nor does a GPU for which the driver reports none, unless
  its model is always sold with it.
- The odd GPU beside whole bridged pairs gets the note `nvlink-islands`.
- Two GPUs whose links end at a switch, but that cannot reach each other, fail with
  `nvlink-p2p-disabled`.
- A GPU whose links lead to one outside the set fails with `nvlink-unpaired`.
- A GeForce or workstation card that can take a bridge, such as an RTX 3090, gets the note
  `nvlink-absent`.
- A model that is sold with bridges, as the H100 NVL and H200 NVL are, fails with `nvlink-unpaired`.
- If the input does not show the state of its links, it gets the warning `nvlink-absent`, and the
  verdict is unknown. So does an SXM or GB200 GPU with no active link, in a paste that does not show
  whether the host is a virtual machine.
- If all its links are inactive, because no bridge is fitted or a virtual machine withholds them, it
  gets the warning `nvlink-absent`.
"""

from gputopo.defects import Defect
from gputopo.defects.pairing import LinksAbsent, LinkStates, Unpaired
from gputopo.hardware.catalogue import Form
from gputopo.interconnect.nvlink import active_links
from gputopo.interconnect.routes import Routes
from gputopo.reading.devices import Gpu


def isolation_defect(routes: Routes, gpu: Gpu) -> Defect | None:
    """None for a GPU that has no NVLink by design, or whose links to a switch are up."""
    model, has_links, at = routes.model(gpu), routes.has_links(gpu), (gpu.index,)
    # NVML also says "no NVLink" where it is switched off, so that does not clear a model
    # that is always sold linked.
    says_none = gpu.nvlinks is not None and not gpu.nvlinks.supported
    if model.form == Form.PLAIN or (says_none and not model.is_sold_linked):
        return None
    if gpu.index in routes.on_switch:
        return None
    if has_links or model.form == Form.BRIDGED:
        partners = tuple(sorted(routes.neighbours[gpu.index]))
        return Unpaired(gpus=at, has_links=has_links, partners=partners)
    if model.form == Form.BRIDGEABLE and not model.server_card:
        return LinksAbsent(gpus=at, states=LinkStates.SELDOM_BRIDGED)
    count = active_links(routes, gpu)
    if count is None:
        return LinksAbsent(gpus=at, states=LinkStates.UNREAD)
    if model.is_always_wired and routes.reading.virtualized is None and not (says_none or count):
        return LinksAbsent(gpus=at, states=LinkStates.INACTIVE_ON_UNKNOWN_HOST)
    return LinksAbsent(gpus=at, states=LinkStates.INACTIVE)


def may_be_spare(routes: Routes, gpu: Gpu) -> bool:
    """A spare card beside whole pairs is normal. A soldered GPU without any link is not."""
    return routes.has_links(gpu) or not routes.model(gpu).is_always_wired
