"""The outputs that gputopo reads, and the signs by which it finds them in a text."""

import enum
import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from gputopo.sources.text.fragment import Fragment


class Takes(enum.Enum):
    """How a reader is given a long text."""

    TEXT = enum.auto()  # a function gets all the blocks that may be for it, as one text
    BLOCKS = enum.auto()  # a function gets each alone, since it reads line by line
    STREAM = enum.auto()  # a `StreamReader` is fed with each


class StreamReader(Protocol):
    is_open: bool  # the next block may hold more rows, with no sign among them

    def feed(self, block: str, first_line: int) -> None: ...
    def finish(self) -> Iterable[Fragment]: ...


class Format(NamedTuple):
    name: str  # by which users know it
    reader: str  # a module of this package, and its function or class if that is not `read`
    # Patterns in lower case, of which any part of such an output has one within a block's length.
    # Each begins with a literal, which makes the search many times faster.
    signs: tuple[str, ...]
    takes: Takes = Takes.TEXT

    def shows_in(self, lowered: str) -> bool:
        return any(re.search(sign, lowered) for sign in self.signs)

    def load(self) -> Any:
        """Only the readers that an input needs are imported, which keeps the start quick."""
        module, _, name = self.reader.partition(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), name or "read")

    def read(self, text: str) -> Iterator[Fragment]:
        return self.labelled(self.load()(text))

    def labelled(self, fragments: Iterable[Fragment]) -> Iterator[Fragment]:
        return (replace(each, output=each.output or self.name) for each in fragments)


# What `grep` may leave of `nvidia-smi -q`.
_GREPPED = (
    r"link\s+width",
    r"pcie\s+generation",
    r"remapping\s+f",
    r"slowdown\s+:",
    "recovery action",
    r"volatile\s*\n",
)

FORMATS = (
    Format(
        "nvidia-smi topo -m, -mp and -p2p",
        "matrix",
        (
            r"gpu ?[0-9]{1,4}\W+(?:x\b|gpu|nic|mlx|cpu|nv[0-9]|ok\b|node\s+node)",
            r"sys\s+(?:sys|node)\s",
        ),
    ),
    Format(
        "nvidia-smi -L, nvlink -s, -R and -e, and c2c -s",
        "gpu_list",
        (r"gpu[ \t]+[0-9][0-9,]*:\s+(?:nvidia|tesla|geforce|quadro|titan|.{1,96}\(uuid)", "c2c"),
    ),
    Format(
        "nvidia-smi -q",
        "smi_query",
        (r"gpu\s+(?:id=|[0-9a-f]{4,8}:[0-9a-f]{2}:)", r"fabric\s*\n", "remapped rows", *_GREPPED),
    ),
    Format("nvidia-smi", "smi_table", (r"\|\s+[0-9]{1,4}\s[^|\n]{1,80}\so[nf]",)),
    Format(
        "nvidia-smi --query-gpu",
        "smi_csv.CsvReader",
        (
            "--query-",
            r"\.(?:bus_id|link\.|errors\.|failure|pending|hw_|total\b|used\b|gpu\b)",
            r"_(?:version|cap|action)\b",
            r"uuid[ ,;\t\"]*(?:$|\n|[,;\t])",
            r"fabric\.stat|reset_status\.",
        ),
        Takes.STREAM,
    ),
    Format("rocm-smi --showtopo", "rocm.read_rocm_smi", ("between two gpus",)),
    Format("amd-smi topology", "rocm.read_amd_smi", (" table:", '"link_type"')),
    Format("NCCL and RCCL topology XML", "nccl_xml", (r"<system\s", r"<pci\s")),
    Format(
        "nccl-tests and rccl-tests",
        "nccl_tests.Runs",
        (
            r"rank\s+[0-9]+\s+(?:group|pid)",
            "busbw",
            r"bounds\s+values",
            r"sum\s+-?[0-9]",
            r"none\s+-?[0-9]",
        ),
        Takes.STREAM,
    ),
    Format("nvbandwidth", "nvbandwidth", ("nvbandwidth", "_memcpy_", "_latency_sm")),
    Format("p2pBandwidthLatencyTest", "p2p_sample", ("p2p=", r"latency test\]")),
    Format(
        "perftest, osu_bw, bandwidthTest, simpleP2P and all_reduce_bench.py",
        "small_benchmarks",
        ("#iterations", "bw_average", r"bandwidth\s*\(", r"peer\s+to\s+peer", r"of\s+all_reduce"),
    ),
    Format(
        "lspci -vv", "lspci", (r"controller(?:\s+\[030[02]\])?:\s+nvidia", "lnksta:", "acsctl:")
    ),
    Format(
        "ibstat, ibstatus and ibv_devinfo",
        "infiniband",
        (r"ca\s+(?:type:|['\u2018])", "hca_id:", r"state:\s+(?:[0-9]:\s+)?[adi]", r"rate:\s+[0-9]"),
    ),
    Format("dcgmi nvlink", "dcgmi.read_links", (r"gpuid\s+[0-9]+:", r"nvlink\s+error\s+counts")),
    Format("dcgmi diag", "dcgmi.read_diagnosis", (r"\|\s*(?:diagnostic|error|warning|fail)\b",)),
    Format("NCCL's settings", "messages.read_settings", ("nccl_p2p_",), Takes.BLOCKS),
    Format("gputopo collect", "collected", ("gputopo-collect",)),
    Format(
        "kernel and fabric manager logs",
        "kernel_log",
        (
            "nvrm:",
            r"xid(?:\s+\(|=)",
            r"\[tid\s",
            r"fabric\s*manager",
            r"\[ *[0-9]+\.[0-9]{6}\]",
            " kernel: ",
        ),
        Takes.BLOCKS,
    ),
    Format("error messages", "messages", ("",), Takes.BLOCKS),  # its table has their words
)
