"""Reads records that a later release may have added to."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def from_known(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass, and ignore the keys that it has no field for."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
