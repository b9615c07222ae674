"""The command that explains a finding code or a label."""

import difflib
import re
from typing import Annotated

import typer

from gputopo.checks.codes import CODES
from gputopo.cli import options
from gputopo.cli.output import print_json
from gputopo.defects import Severity
from gputopo.errors import UsageError
from gputopo.hardware.xids import look_up
from gputopo.reading.base import Record
from gputopo.render.text import paragraph, sections

Term = Annotated[
    list[str] | None,
    typer.Argument(metavar="WORD", help="A finding code, or a word such as PIX, ACS or Xid 79."),
]
_LABELS = {
    "NVLink": "NVIDIA's direct link between GPUs, several times as fast as PCIe. A matrix shows it "
    "as NV and the number of links, whether they are a bridge, a mesh or go through an NVSwitch.",
    "xGMI": "AMD's direct link between GPUs, also called Infinity Fabric.",
    "C2C": "The coherent link between a GPU and a Grace CPU. Host copies use it instead of PCIe.",
    "PCIe": "The bus between a GPU and its CPU. At 16 lanes it carries 16, 32 or 63 GB/s each way "
    "in generations 3, 4 and 5.",
    "PIX": "PCIe through at most one switch. It is the closest PCIe path, and it is not NVLink.",
    "PXB": "PCIe through several switches, without reaching the CPU. It is not NVLink.",
    "PHB": "PCIe through one host bridge of a CPU. It is not NVLink. A virtual machine often shows "
    "this for every pair, whatever the real path.",
    "NODE": "PCIe through two host bridges of one NUMA node. It is not NVLink.",
    "SYS": "PCIe, and then the link between NUMA nodes or sockets. It is the slowest path.",
    "SOC": "What old drivers call SYS.",
    "X": "The device itself.",
    "island": "A group of GPUs that NVLink or xGMI joins, directly or through other GPUs of it.",
    "pairing": "How well the cables join a set of GPUs: full (every pair), connected (through "
    "other GPUs of the set), islands, partial (some GPU is alone), none, single or unknown.",
    "paired": "Each GPU of the set has a partner in it, over links that carry traffic.",
    "bridge": "A connector that joins the NVLinks of two or four PCIe cards in nearby slots.",
    "ring": "A loop of links that visits each GPU once. An all-reduce is faster with more of them.",
    "peer access": "A GPU can read and write another's memory directly, over NVLink or PCIe. "
    "Without it, copies pass through the host's memory.",
    "all-reduce": "The collective that sums a tensor over all GPUs and gives each the result. "
    "Training and tensor-parallel serving spend most of their communication in it.",
    "NUMA": "Each CPU socket, or part of one, is a NUMA node with memory and PCIe slots of its "
    "own. A GPU's host copies are fastest with the memory of its own node.",
    "MIG": "Multi-Instance GPU divides one GPU into several, which have no NVLink or peer access.",
    "ECC": "The code that protects a GPU's memory. A corrected error is harmless, and an "
    "uncorrectable one ends the job that meets it.",
    "RDMA": "A NIC writes straight into another host's memory, over InfiniBand, RoCE or EFA. It is "
    "many times as fast as TCP sockets.",
    "fabric manager": "The service that sets up a host's NVSwitches. Until it has, CUDA does not "
    "start there.",
    "exclusive mode": "A compute mode in which only one process at a time can use the GPU.",
    "NVSwitch": "A chip that joins the NVLinks of many GPUs, so any two can use all of theirs.",
    "NVLS": "NVLink SHARP. From Hopper on, NVSwitches can add up an all-reduce themselves, which "
    "makes it about a third faster. It needs a working fabric manager.",
    "IOMMU": "The part of a CPU that translates the addresses which devices use. While it does, "
    "copies between GPUs over PCIe can be slow, hang or deliver wrong data. On bare metal, boot "
    "with iommu=pt.",
    "ACS": "Access Control Services, a setting of PCIe switches. It sends traffic between two "
    "devices up to the CPU and back, which slows peer copies and GPUDirect. Virtual machines need "
    "it; on bare metal, turn it off in the BIOS.",
    "GPUDirect": "GPUDirect RDMA lets a NIC read and write GPU memory without a copy through the "
    "host. It needs the nvidia-peermem module, or DMA-BUF with the open kernel driver.",
    "Xid": "An error that NVIDIA's driver writes to the kernel's log, with a number for its kind. "
    "An SXid is the same for an NVSwitch. Ask for one as in `gputopo explain Xid 79`.",
}
_OTHER_SPELLINGS = {
    "gpudirect rdma": "GPUDirect",
    "gdr": "GPUDirect",
    "sxid": "Xid",
    "numa node": "NUMA",
    "p2p": "peer access",
    "allreduce": "all-reduce",
    "islands": "island",
    "rings": "ring",
    "bridges": "bridge",
    "bridged": "bridge",
}


def explain(words: Term = None, json: options.Json = False) -> None:
    """Explain a finding code or a word of a report.

    Without a word, lists them all.
    """
    word = " ".join(words) if words else None
    if json:
        print_json([*map(_explanation, _words())] if word is None else _explanation(word))
    else:
        print(_index_text() if word is None else _explanation_text(_explanation(word)))


class Explanation(Record, frozen=True, kw_only=True):
    word: str
    severity: Severity | None  # None for a label
    text: str


def _words() -> list[str]:
    return [*sorted(CODES), *_LABELS]


def _explanation(word: str) -> Explanation:
    known = {each.lower(): each for each in _words()}
    if links := re.fullmatch(r"nv([0-9]{1,2}|#)", word.lower()):
        text = f"NVLink with {links[1]} bonded links. {_LABELS['NVLink']}"
        return Explanation(word=word.upper(), severity=None, text=text)
    if numbered := re.fullmatch(r"(s?)xid[\s:_-]*([0-9]{1,6})|([0-9]{1,3})", word.strip().lower()):
        number, is_switch = int(numbered[2] or numbered[3]), bool(numbered[1])
        xid, name = look_up(number, is_switch), "SXid" if is_switch else "Xid"
        text = f"{xid.meaning[0].upper()}{xid.meaning[1:]}. {xid.action}"
        return Explanation(word=f"{name} {number}", severity=None, text=text)
    word = _OTHER_SPELLINGS.get(word.lower(), word)
    if word.lower() not in known:
        close = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
        hint = f"Did you mean {known[close[0]]}?" if close else "`gputopo explain` lists them."
        raise UsageError(f"{word!r} is no finding code or label. {hint}")
    word = known[word.lower()]
    if word in _LABELS:
        return Explanation(word=word, severity=None, text=_LABELS[word])
    kind, documentation = CODES[word]
    return Explanation(word=word, severity=kind.effect.severity, text=documentation)


def _explanation_text(entry: Explanation) -> str:
    heading = entry.word + (f" ({entry.severity})" if entry.severity else "")
    return sections([heading, *(paragraph(" ".join(p.split())) for p in entry.text.split("\n\n"))])


def _index_text() -> str:
    codes, labels = ", ".join(sorted(CODES)), ", ".join(["NV#", *_LABELS])
    return sections([f"Finding codes\n{paragraph(codes)}", f"Labels\n{paragraph(labels)}"])
