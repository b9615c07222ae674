"""Reads a machine's description, as price lists and people write it.

Each `_take` method cuts one kind of fact out of the text. What is left must name a card and
nothing else, since an overlooked word could change the machine.
"""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gputopo.errors import UnknownGpuError, UsageError, shown
from gputopo.hardware.cards import Card, cards, cards_of_chip, of_edition, telling_words
from gputopo.hardware.catalogue import (
    MOST_IN_A_RACK,
    Wiring,
    has_words,
    model_of,
    vgpu_profile,
    words_of,
)
from gputopo.reading.base import Record
from gputopo.reading.network import Network, parse_network

_LONGEST = 200  # characters
_WIDTHS = (1, 2, 4, 8, 16)
_GPUS_OF_A_DGX, _GPUS_OF_A_TRAY = 8, 4
_GRACE_MEMORY_GB = (120, 240, 480, 576, 624, 960)  # alone, or with that of its GPUs
_EXAMPLES = 'Write it as in "8x H100 SXM", "2x RTX 3090:gen3:x8" or "p5.48xlarge".'
_NUMBERS = {"SINGLE": 1, "ONE": 1, "DUAL": 2, "TWO": 2, "TRIPLE": 3, "THREE": 3, "QUAD": 4}
_NUMBERS |= {"FOUR": 4, "SIX": 6, "EIGHT": 8}
_INFINIBAND = {"EDR": 100, "HDR": 200, "NDR": 400, "XDR": 800}  # Gbit/s
_NUMBER = r"(?<![A-Z0-9.])[0-9][0-9,]{0,6}(?:\.[0-9]{1,3})?"
_BITS = r"(?:BPS|BIT(?:/S)?|B/S)"
_RDMA = r"(?:(?:(?:QUANTUM-?2|[EHNX]DR|INFINIBAND|IB|ROCE(?: ?V2)?|RDMA|EFA)\b ?)+)"
_NICS = r"(?:NICS?|HCAS?|NETWORK(?:ING)?|INTERCONNECT)? ?"
_EACH = r"(?:EACH|PER (?:GPU|CARD)|/ ?GPU)\b"
_MONEY = "[$\u20ac\u00a3]"
_PRICE = rf"@? ?(?:{_MONEY} ?[0-9.,]+|\b[0-9.,]+ ?{_MONEY})(?: ?(?:/|PER) ?[A-Z]+)*"
_CPU = (
    r"(?:AMD |INTEL )?\b(?:EPYC|XEON|RYZEN|THREADRIPPER)\b(?: (?:THREADRIPPER|PLATINUM|GOLD|SILVER|"
    r"PRO|GENOA|MILAN|ROME|TURIN|[579])\b)*(?: (?:[EW][0-9]?-)?[0-9]{4}[A-Z0-9]{0,3}\b)?"
)
_OF_THE_HOST = (
    rf"(?:\b[0-9]+ ?X ?)?(?:{_CPU}|[0-9][0-9.,]* ?(?:V?CPUS?(?: CORES)?|V?CORES|GBE|"
    r"[GT]I?B(?: OF)?(?: SYSTEM| HOST| LOCAL)? (?:RAM|DDR[45]|NVME(?: SSD)?|SSD|DISK|STORAGE))\b)"
)
_SLOW_NETWORK = (
    rf"(?:\b[0-9]+ ?X ?|\b)(?:[0-9]{{1,2}}(?:\.[0-9])? ?G|[0-9]+ ?M){_BITS}\b(?! ?{_RDMA})"
)
# Other ways to say the same, in upper case.
_SYNONYMS = (
    (r"(?<=0[5-8]0) ?S\b", " SUPER"),
    (r"\bA([0-9]{4} ADA)\b", r"\1"),
    (r"\bRTX ?([0-9]{4} BLACKWELL)(?<=00 BLACKWELL)", r"RTX PRO \1"),
    (r"\b(?<![05]0 )ADA LOVELACE\b|\bBLACKWELL ULTRA\b", " "),
    (r"\bDGX SPARK\b", "GB10"),
    (r"PCI[ -]E(?:XPRESS)?\b", "PCIE"),
    *((rf"\b([0-9]+ ?X) ?{name}\b", rf"\g<1>{gbit}G IB") for name, gbit in _INFINIBAND.items()),
)
_UNREADABLE = {
    r"\bMIG\b|\b1 ?/ ?[2-9]\b": ("it names a part of a GPU", "Describe whole GPUs."),
    r"^[0-9]+ ?- ?[0-9]+ ?X": ("it has a range of counts", "Give one count."),
}
_BRAND = "NVIDIA|AMD|TESLA|GEFORCE|[RG]TX|QUADRO|RADEON|CMP|GPU"
_WIRINGS: dict[str, Wiring | None] = {
    r"(?:NO|NON|WITHOUT|W/O)[ -]?(?:NVLINK|BRIDGES?)|UNBRIDGED": Wiring.PCIE,
    r"(?:NVLINK[ -]?)?BRIDGE[SD]?": Wiring.BRIDGES,
    r"(?:NVLINK |NV)?SWITCH": Wiring.SWITCH,
    r"MESH": Wiring.MESH,
    r"NV-?LINK(?:ED)?|XGMI|INFINITY FABRIC": None,  # linked, in any way
}
# Words that say nothing more of a machine than its card's name does.
_FILLER = (
    r"GPUS?|CARDS?|TENSOR|CORE|GENERATION|EDITION|QUADRO|RADEON|Q|BLACKWELL|HOPPER|GRACE|"
    r"LOVELACE|AMPERE|TURING|VOLTA|SUPERCHIPS?|VRAM|HBM\d?E?|GDDR\dX?|MEMORY|ECC|WITH|AND|OF|"
    r"INSTANCE|POD|NODE|SERVER|BM|VM|NVL\d+|AC|CC|PC|ACTIVE|FHHL|LS|FE|LHR|PG50\d|3E|"
    r"SXM\d?|OAM|[HD]GX|PCIE|NVL|WORKSTATION|MAXQ?|COMMUNITY|SECURE|CLOUD|SPOT|ON|DEMAND|RESERVED|"
    r"DEDICATED|BARE|METAL|SMALL|MEDIUM|X?LARGE|STANDARD|[GN]\d"
)


class Description(Record, frozen=True, kw_only=True):
    """None is what the text leaves open."""

    text: str
    name: str  # of the GPU. It may be that of a chip that is sold in several forms.
    cards: tuple[Card, ...] = ()  # any will do; empty for a GPU that the table lacks
    count: int | None = None  # on each host
    hosts: int = 1
    memory_gb: int | None = None  # of each GPU
    wiring: Wiring | None = None
    says_linked: bool = False  # whatever the wiring
    generation: int | None = None
    width: int | None = None
    network: Network | None = None
    rdma_gbit: float | None = None  # of all NICs together; 0 where the text gives no rate
    of_the_host: tuple[str, ...] = ()  # such as CPUs and disks, which gputopo does not read


@cache
def instance_types() -> dict[str, str]:
    data = Path(__file__).with_name("instances.toml").read_bytes()
    return msgspec.toml.decode(data, type=dict[str, str])


def parse_description(text: str) -> Description:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= _LONGEST:
        raise UsageError(f"The description of a machine is empty, too long or no text. {_EXAMPLES}")
    return _Parser(" ".join(text.split())).read()


class _StatedMemory(NamedTuple):
    gb: float
    is_total: bool | None = None  # of all the GPUs; None if the text does not say


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._facts: dict[str, object] = {}
        self._sizes: list[_StatedMemory] = []
        self._gbit_for_each_gpu = 0.0
        self._is_card = False  # the name of the model has PCIe in it
        plain = re.sub("[\u00d7\u2715*]", "x", re.sub("[\u00ae\u2122]", "", text))
        plain = unicodedata.normalize("NFKC", plain)
        self._head, *self._options = self._without_instance_type(plain).split(":")
        self._rest = ""

    def read(self) -> Description:
        for option in self._options:
            self._read_option(option.strip())
        # A small s is a plural, and a capital one stands for SUPER or is part of the name.
        self._rest = re.sub(r"(?i:(?<!l40))(?<!v100)(?<=0)'?s\b", "", self._head)
        self._rest = self._rest.upper().replace("_", " ")
        for pattern, meaning in _SYNONYMS:
            self._rest = re.sub(pattern, meaning, self._rest)
        for pattern, (cause, next_step) in _UNREADABLE.items():
            if re.search(pattern, self._rest):
                raise self._refusal(cause, next_step)
        self._take(_PRICE)
        of_the_host = [*self._take(_OF_THE_HOST), *self._take(_SLOW_NETWORK)]
        self._state("of_the_host", tuple(self._as_written(m[0].strip()) for m in of_the_host))
        self._take_network()
        self._is_card = bool(re.search(r"[0-9]0 (?:[0-9]+ ?GB )?PCIE", self._rest))
        self._take_slot()
        self._take_wiring()
        for match in self._take(r"\b([0-9]{1,6}) ?X? ?(?:NODE|HOST|SERVER)S\b(?: X\b)?"):
            self._state("hosts", int(match[1]))
        name = self._take_vgpu()
        self._split_off_counts()
        self._take_sizes()
        numbers_before, words, numbers_after = self._numbers_and_words()
        name, found = (name, []) if name else self._card(words)
        self._read_counts(numbers_before, numbers_after, found, words)
        return self._description(name, found)

    def _without_instance_type(self, text: str) -> str:
        match = re.fullmatch(
            r"(?:([0-9]{1,6}) ?x ?)?(?:(?:aws|ec2|gcp|azure) )?(?:ml\.|standard_)?([^:(]+?) ?"
            r"(?:\([^:]*\))?(:.*)?",
            text.lower(),
        )
        known = match and instance_types().get(match[2].replace(" ", "_"))
        if not (match and known):
            return text
        return f"{match[1] or 1}x {known}{match[3] or ''}"

    def _read_option(self, option: str) -> None:
        self._rest = option.upper()
        if self._rest == "PCIE":
            self._state("wiring", Wiring.PCIE)
        elif re.fullmatch("[0-9]{1,6}", option):
            self._state("count", int(option))
        elif re.fullmatch(r"[0-9]+ ?X ?[0-9.]+ ?(?:G\S*)?", self._rest):
            self._state("network", parse_network(option))
        else:
            self._take(_PRICE)
            self._take_network()
            self._take_slot()
            self._take_wiring()
            self._take_sizes()
            for match in self._take(r"(?:PCIE ?)?\bX ?([0-9]{1,3})\b"):
                self._state("width", int(match[1]))
            if self._rest.strip():
                raise self._refusal(
                    f"there is no wiring {option!r}",
                    f"After a colon, give one of {', '.join(Wiring)}; or a slot, as in gen3 or x8; "
                    "or the NICs, as in 8x400.",
                )

    def _take(self, pattern: str) -> list[re.Match[str]]:
        matches = list(re.finditer(pattern, self._rest))
        self._rest = re.sub(pattern, " ", self._rest)
        return matches

    def _take_network(self) -> None:
        unit = rf"(?:G{_BITS}\b ?{_RDMA}?|G? ?{_RDMA}|(?<=00)G\b)"
        for match in self._take(rf"{_RDMA}?\b([0-9]{{1,3}}) ?X ?([0-9]{{2,4}}) ?{unit}{_NICS}"):
            self._state("network", parse_network(f"{match[1]}x{match[2]}"))
        total = rf"{_RDMA}?\(?({_NUMBER}) ?([GT])(?:{_BITS}\b\)? ?{_RDMA}?|\b ?{_RDMA})"
        for match in self._take(rf"{total}{_NICS}({_EACH})?"):
            gbit = _value(match[1]) * (1000 if match[2] == "T" else 1)
            if match[3]:
                self._gbit_for_each_gpu = gbit
            else:
                self._state("rdma_gbit", gbit)
        if self._take(rf"\b{_RDMA}{_NICS}"):
            self._facts.setdefault("rdma_gbit", 0)

    def _take_slot(self) -> None:
        generation = r"(?:\bGEN ?([0-9])(?:\.0)?|PCIE(?: ?([0-9])\.0|([0-9])))(?![0-9])"
        width = r"(?:[ ,/]*(?:X ?([0-9]{1,2})|([0-9]{1,2})X)\b)?"
        for match in self._take(rf"(?:PCIE ?)?{generation}{width}"):
            self._state("generation", int(match[1] or match[2] or match[3]))
            if lanes := match[4] or match[5]:
                self._state("width", int(lanes))

    def _take_wiring(self) -> None:
        for pattern, wiring in _WIRINGS.items():
            if self._take(rf"(?<![A-Z])(?:{pattern})(?=X[0-9]|\b)"):
                self._state(*(("wiring", wiring) if wiring else ("says_linked", True)))

    def _take_vgpu(self) -> str | None:
        """The name of a profile, such as A10-24Q."""
        match = re.search(r"(?:(?:GRID|NVIDIA) )?[A-Z]\S*-[0-9]+[A-Z]+4?(?= |$)", self._rest)
        if not (match and vgpu_profile(match[0]) and model_of(match[0]).name):
            return None
        self._rest = self._rest.replace(match[0], " GPU ")
        return match[0]

    def _split_off_counts(self) -> None:
        """Puts spaces around a count that is joined to a name, as in 8xH100 and H100x8."""
        for pattern, spaced in (
            (r"\b(MI[0-9]{3}X) ?([0-9]{1,2})\b(?! ?G|\.[0-9])", r"\1 X\2"),
            (r"\b([0-9]{1,3}) ?(?:X|GPUS?\b)", r" \1X "),
            (r"\b([0-9]{1,3}) ?X", r" \1X "),  # the second of 2x8xH100
            (r"(?<![RG]T)X ?([0-9]{1,2})\b(?! ?G|\.[0-9])", r" X\1 "),
            (r"\b([0-9]{1,2})(?=[ABHLTV][0-9]|RTX)", r"\1X "),
        ):
            self._rest = re.sub(pattern, spaced, self._rest)

    def _take_sizes(self) -> None:
        kind = r"(?: (?:OF )?(?:GPU )?(?:VRAM|MEMORY|HBM[0-9]?E?|GDDR[0-9]X?)\b)?"
        size = rf"({_NUMBER}) ?(G|T(?=I?B))(?:I?B|O)?\b{kind}(?: ?({_EACH})| (?:IN )?(TOTAL)\b)?"
        for match in self._take(size):
            gb = _value(match[1]) * (1000 if match[2] == "T" else 1)
            self._sizes.append(_StatedMemory(gb, True if match[4] else False if match[3] else None))

    def _numbers_and_words(self) -> tuple[list[str], str, list[str]]:
        """The counts before the card's name, that name, and the counts after it."""
        before: list[str] = []
        after: list[str] = []
        words: list[str] = []
        if stray := re.search(r"[^\w ,./()\[\]|+-]|[^\x00-\x7f]", self._rest):
            raise self._refusal(f"{stray[0]!r} is no part of a description", _EXAMPLES)
        for word in " ".join(map(words_of, self._rest.split())).split():
            if word in _NUMBERS or re.fullmatch("X?[0-9]{1,3}|[0-9]{1,6}X", word):
                is_named = any(not re.fullmatch(_FILLER, each) for each in words)
                (after if is_named else before).append(str(_NUMBERS.get(word, word)))
            else:
                words.append(word)
        return before, " ".join(words), after

    def _card(self, words: str) -> tuple[str, list[Card]]:
        found = cards_of_chip(words)
        if not found:
            is_a_name = " " not in words or has_words(words, _BRAND)
            if not (model_of(words).name and is_a_name):
                raise self._unknown(words)
            return self._as_written(words), []  # a rare card, by the name that its driver gives
        chip, editions = found[0].chip, of_edition(found, words)
        known = _FILLER if editions is found else f"{_FILLER}|SE?|W[SK]"
        others = telling_words(words) - telling_words(chip)
        if stray := [w for w in words.split() if w in others and not re.fullmatch(known, w)]:
            if cards_of_chip(" ".join(stray)):
                raise self._refusal("it names two models", "Describe GPUs of one model.")
            word = self._as_written(stray[0])
            raise self._refusal(
                f"{word!r} is not understood",
                f"Leave it out, or name another card.{_nearest(words)}",
            )
        found = self._of_form(editions, words)
        found = [card for card in found if card.mark and has_words(words, card.mark)] or found
        return found[0].name if len({card.form for card in found}) == 1 else chip, found

    @property
    def _is_switched(self) -> bool:
        return self._facts.get("wiring") in (Wiring.SWITCH, Wiring.MESH)

    def _of_form(self, found: list[Card], words: str) -> list[Card]:
        chip = found[0].chip
        modules = [card for card in found if model_of(card.name).is_always_wired]
        is_module = has_words(words, r"SXM\d?|OAM|[HD]GX|PG50[69]")
        says_pcie = has_words(words, "PCIE") or (self._is_card and not self._is_switched)
        if (
            has_words(words, r"NVL[24]?") and not model_of(chip).c2c_links
        ):  # where it names the rack
            if has_words(words, "PCIE") and "wiring" not in self._facts:
                raise self._refusal(
                    "PCIe may mean the card or the wiring",
                    f'For unbridged cards, put it after a colon, as in "2x {chip} NVL:pcie".',
                )
            form, fitting = "NVL", [card for card in found if card.form == "NVL"]
        elif is_module or (has_words(words, "HBM3") and modules and not says_pcie):
            form = "SXM"
            fitting = [card for card in modules if has_words(words, card.form.upper() or "-")]
            fitting = fitting or modules
        elif has_words(words, "PCIE") or (says_pcie and len(modules) < len(found)):
            form, fitting = "PCIe", [card for card in found if card not in modules]
            fitting = [card for card in fitting if card.form == form] or fitting
        else:
            return found
        if not fitting:
            raise self._refusal(f"there is no {chip} {form}", _nearest(chip).lstrip())
        return fitting

    def _read_counts(
        self, before: list[str], after: list[str], found: Sequence[Card], words: str
    ) -> None:
        sizes = {str(card.gb) for card in found if card.gb > _GPUS_OF_A_DGX}
        self._sizes += (_StatedMemory(int(n)) for n in after if n in sizes)  # as in A100-80
        after = [number for number in after if number not in sizes]
        if after and after[-1].startswith("X") and self._is_a_width(after[-1], before, found):
            self._state("width", int(after.pop()[1:]))
        if (before and after) or len(before) > 2 or len(after) > 1:
            raise self._refusal("it has more numbers than a count of hosts and GPUs", _EXAMPLES)
        counts = [int(number.strip("X")) for number in before or after]
        if has_words(words, "DGX") and len(counts) < 2:
            is_of_gpus = counts == [_GPUS_OF_A_DGX] and not re.match(
                "[0-9]+X +DGX", self._rest.strip()
            )
            counts += [] if is_of_gpus else [_GPUS_OF_A_DGX]
        elif not counts and (system := re.search(r"\bNVL([0-9]{1,2})\b", words)):
            trays, size = divmod(int(system[1]), _GPUS_OF_A_TRAY)
            counts = [size] if size else [trays, _GPUS_OF_A_TRAY]
        for fact, number in zip(("count", "hosts"), reversed(counts), strict=False):
            self._state(fact, number)

    def _is_a_width(self, number: str, before: Sequence[str], found: Sequence[Card]) -> bool:
        """Whether the x8 after a name is its slot's width, and not the count."""
        follows_pcie = has_words(self._rest, f"PCIE +{number}")
        if before or number == "X16":
            return follows_pcie or (bool(before) and number in ("X4", "X8", "X16"))
        if follows_pcie and not (found and found[0].form):  # in "H100 PCIe x8" it is the form
            raise self._refusal(
                f"{number.lower()} may be the count or the width", "Put the count first, as in 2x."
            )
        return False

    def _description(self, name: str, found: list[Card]) -> Description:
        description = Description(text=self._text, name=name, **self._facts)  # type: ignore[arg-type]
        count = description.count
        if count == 0 or description.hosts == 0:
            raise self._refusal("a count in it is 0", "Give a whole number above zero.")
        if description.width not in (None, *_WIDTHS):
            raise self._refusal(f"no slot is x{description.width}", "Use x1, x2, x4, x8 or x16.")
        if description.generation not in (None, *range(1, 7)):
            raise self._refusal(f"there is no Gen{description.generation}", "Use gen1 to gen6.")
        if description.says_linked and description.wiring == Wiring.PCIE:
            raise self._refusal("it has both links and none", "Leave one of the two out.")
        memory_gb = self._memory_gb(found, min(count or 1, MOST_IN_A_RACK), description.hosts)
        if any(card.gb == memory_gb for card in found):  # one with more will do too
            found = [card for card in found if card.gb >= (memory_gb or 0)]
        if found and len({card.form for card in found}) == 1:
            name = found[0].name
        if self._gbit_for_each_gpu and description.network is None:
            network = parse_network(f"{count or 1}x{self._gbit_for_each_gpu:g}")
            description = replace(description, network=network)
        name = self._drivers_name(name)
        return replace(description, name=name, cards=tuple(found), memory_gb=memory_gb)

    def _memory_gb(self, found: Sequence[Card], count: int, hosts: int) -> int | None:
        """A listing may give the memory of one GPU, that of all of them, or both."""
        is_superchip = found and model_of(found[0].name).c2c_links
        sizes = (s for s in self._sizes if not (is_superchip and s.gb in _GRACE_MEMORY_GB))
        each = {self._of_one_gpu(size, found, count, hosts) for size in sizes}
        if len(each) > 1:
            raise self._refusal("it gives two sizes of memory", "Give that of one GPU.")
        return next(iter(each), None)

    def _of_one_gpu(
        self, size: _StatedMemory, found: Sequence[Card], count: int, hosts: int
    ) -> int:
        shares = [] if size.is_total else [size.gb]
        shares += [] if size.is_total is False else [size.gb / count, size.gb / count / hosts]
        card = next((card for share in shares for card in found if card.has_size(share)), None)
        is_enlarged = any(each.enlarged_gb == shares[0] for each in found)
        if card and is_enlarged:
            raise self._refusal(
                f"{size.gb:g} GB may be the memory of each GPU or of all", "Add each or total."
            )
        is_smaller = 1 <= shares[0] <= max((each.gb for each in found), default=shares[0])
        if not (card or is_enlarged or is_smaller):
            sold = " or ".join(dict.fromkeys(str(each.gb) for each in found)) or "more"
            raise self._refusal(
                f"no such GPU has {size.gb:g} GB", f"It has {sold} GB. Call the host's memory RAM."
            )
        return card.gb if card else round(shares[0])

    def _drivers_name(self, name: str) -> str:
        """A name as `nvidia-smi -L` prints it is kept, so that a build can be a baseline."""
        match = re.fullmatch(r"(?:[0-9]+ ?x ?)*((?:NVIDIA|AMD|Tesla) [\w -]+?) ?", self._head)
        is_same = match and model_of(match[1]) == model_of(name)
        has_count = match and re.search(
            r"(?i)\b(?:[0-9]+ ?x|x ?[0-9]+|gen|nvlink|[HD]GX)", match[1]
        )
        return match[1] if match and is_same and not has_count else name

    def _state(self, fact: str, value: object) -> None:
        if self._facts.setdefault(fact, value) != value:
            raise self._refusal(
                f"it gives both {self._facts[fact]} and {value} as the {fact}",
                "Give one of the two.",
            )

    def _as_written(self, words: str) -> str:
        match = re.search(re.escape(words), self._text, re.IGNORECASE)
        return match[0] if match else words

    def _refusal(self, cause: str, next_step: str) -> UsageError:
        return UsageError(f"Cannot read the machine {shown(self._text)}: {cause}. {next_step}")

    def _unknown(self, words: str) -> UnknownGpuError:
        hint = _nearest(words) or _nearest(self._head, list(instance_types())) or f" {_EXAMPLES}"
        return UnknownGpuError(
            f"The GPU model or instance type of {shown(self._text)} is not in the catalogue.{hint}"
        )


def _value(number: str) -> float:
    return float(number.replace(",", ""))


def _nearest(words: str, among: Sequence[str] = ()) -> str:
    names = {name.upper(): name for name in among or (card.name for card in cards())}
    close = difflib.get_close_matches(words.upper(), names, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(names[each]) for each in close)}?" if close else ""
