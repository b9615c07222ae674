"""Tells from a GPU's name which products of `cards.toml` it can be."""

import re
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from gputopo.hardware.catalogue import has_words, model_of, vgpu_profile, words_of
from gputopo.reading.base import Record

FULL_WIDTH = 16
# Words that may or may not be in a name of one and the same product.
_BRANDS = frozenset(["NVIDIA", "AMD", "INSTINCT", "TESLA", "GEFORCE", "RTX", "GTX", "RX", "GRID"])
# Some drivers give the number of the board in place of the chip.
_BOARDS = {"PG506": "A100", "PG509": "A100", "PG500": "V100", "PG503": "V100"}
_EDITIONS = {"Max-Q": "MAX ?Q", "Server": "SERVER|SE|S", "Workstation": "WORKSTATION|W[SK]"}
# Listings give sizes in GB or GiB, and before or after the driver's reserve.
_SAME_SIZE = 0.08


class Card(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One row of the table, whose header explains the fields."""

    chip: str
    form: str = ""
    gb: int
    mib: int | None = None
    gb_per_s: float | None = None
    tflops: float | None = None
    lanes: int = FULL_WIDTH
    enlarged_gb: int | None = None
    mark: str = ""

    @property
    def name(self) -> str:
        return f"{self.chip} {self.form}".rstrip()

    def has_size(self, gb: float) -> bool:
        return abs(gb / self.gb - 1) <= _SAME_SIZE


class _CardsFile(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cards: tuple[Card, ...]


@cache
def cards() -> tuple[Card, ...]:
    data = Path(__file__).with_name("cards.toml").read_bytes()
    return msgspec.toml.decode(data, type=_CardsFile).cards


def telling_words(name: str | None) -> set[str]:
    """Those by which two products differ."""
    words = re.sub(r"(?<=\d{4})(?=D\b)|(?<=^K\d\d)(?=[A-Z])", " ", words_of(name)).split()
    return {_BOARDS.get(word, word) for word in words} - _BRANDS


@cache
def _chips() -> dict[str, set[str]]:
    return {card.chip: telling_words(card.chip) for card in cards()}


def cards_of_chip(name: str | None) -> list[Card]:
    """Every form and size of the chip that the name has."""
    profile, model = vgpu_profile(name), model_of(name)
    words = telling_words(profile.board if profile else name)
    words |= telling_words(model.name) & {"QUADRO", "RADEON"}  # which names often leave out
    fitting = [chip for chip, own in _chips().items() if own <= words]
    chip = max(fitting, key=lambda each: len(_chips()[each]), default=None)
    return [card for card in cards() if card.chip == chip and not model.mobile]


def of_edition(among: list[Card], name: str | None) -> list[Card]:
    stated = next((e for e, words in _EDITIONS.items() if has_words(words_of(name), words)), None)
    return [card for card in among if card.form == stated] or among


@lru_cache(maxsize=256)
def cards_of(name: str | None) -> tuple[Card, ...]:
    """What a driver means by this name. There are several if it leaves the form or size open."""
    model, words = model_of(name), words_of(name)
    found = of_edition(cards_of_chip(name), name)
    found = [card for card in found if model_of(card.name) == model] or found
    marked = [card for card in found if card.mark and has_words(words, card.mark)]
    sizes = sizes_in(name)
    sized = [card for card in found if any(map(card.has_size, sizes))]
    return tuple(marked or sized or found)


def sizes_in(name: str | None) -> list[int]:
    return [int(size) for size in re.findall(r"\b([1-9]\d{0,2})GB?\b", words_of(name))]


def named_memory_gb(name: str | None) -> int | None:
    """The size that the name itself gives. A superchip's may be that of its CPU's memory."""
    if profile := vgpu_profile(name):
        return profile.memory_gb
    return None if model_of(name).c2c_links else next(iter(sizes_in(name)), None)


def nominal_memory_bytes(name: str | None) -> int | None:
    """What the driver reports for a card of this name."""
    gb = named_memory_gb(name) or next((card.gb for card in cards_of(name)), None)
    return gb and reported_bytes(name, gb)


def reported_bytes(name: str | None, gb: int) -> int:
    """For a size as listings give it."""
    known = (card.mib for card in cards_of(name) if card.gb == gb and not vgpu_profile(name))
    return (next(known, None) or gb << 10) << 20


def card_of(name: str | None, memory_bytes: int | None) -> Card | None:
    found = cards_of(name)
    sized = (card for card in found if card.has_size((memory_bytes or 0) / 2**30))
    return next(sized, None) or next(iter(found), None)


def lanes_of(name: str | None) -> int | None:
    return next((card.lanes for card in cards_of(name)), None)
