"""What every type of the model is made from."""

import enum
import json
from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec

from gputopo.errors import UsageError, shown

EnumMember = TypeVar("EnumMember", bound="StrEnum")

# Decoding enforces these bounds. They are far outside anything that real hardware reports.
Index = Annotated[int, msgspec.Meta(ge=0, lt=10**9)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Small = Annotated[int, msgspec.Meta(ge=0, le=255)]  # lanes, generations and links
LinkCount = Annotated[int, msgspec.Meta(ge=1, lt=1000)]
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**50)]  # in bytes
Rate = Annotated[float, msgspec.Meta(ge=0, le=1e7)]  # in GB/s
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e7)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A frozen value. Subclasses repeat `kw_only=True`, which msgspec does not inherit."""


class StrEnum(str, enum.Enum):
    """An enum that equals its value and prints as it."""

    @classmethod
    def named(
        cls: type[EnumMember], name: object, what: str, among: Sequence[EnumMember] = ()
    ) -> EnumMember:
        """The member that a user means."""
        choices = among or list(cls)
        if name not in choices:
            raise UsageError(f"There is no {what} {shown(name)}. Use one of: {', '.join(choices)}.")
        return cls(name)

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def json_text(document: object) -> str:
    # The standard encoder escapes every control character and needs no particular locale.
    return json.dumps(msgspec.to_builtins(document), indent=2)
