"""Fields that a later release adds. At their defaults they change no stored digest."""

import dataclasses
from typing import Any

ADDED = {"added": True}
"""The `metadata` of such a field."""


def unused_additions(instance: Any) -> set[str]:
    def default(field: dataclasses.Field[Any]) -> Any:
        factory = field.default_factory
        return field.default if factory is dataclasses.MISSING else factory()

    added = (field for field in dataclasses.fields(instance) if field.metadata == ADDED)
    return {field.name for field in added if getattr(instance, field.name) == default(field)}
