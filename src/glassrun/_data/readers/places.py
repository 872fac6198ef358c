"""Leads from an example's number in a reader or a loader back to the user's own data."""

from typing import Any

from torch.utils.data import Subset

from glassrun._data.origins import Finder, Origin
from glassrun._data.readers.mixture import layout_of
from glassrun._data.readers.reader import InputReader
from glassrun._data.text.sources import Windows


class Places:
    def __init__(self, data: Any) -> None:
        self.source: Any = (
            data.source if isinstance(data, InputReader) else getattr(data, "dataset", None)
        )
        self._finder = Finder()

    def of(self, number: int) -> Origin | None:
        source: Any = self.source
        is_part = isinstance(source, Subset)
        while isinstance(source, Subset):
            number, source = int(source.indices[number]), source.dataset
        if (layout := layout_of(source)) and layout.whole is None:
            which, number = layout.origin(number)
            source = layout.sources[which]
            if not isinstance(source, Windows) and not hasattr(source, "locate"):
                return Origin(layout.names[which], "record", number, is_own=False)
        elif layout:
            source = layout.whole
        if isinstance(source, Windows):
            origin = self._finder.origin(*source.first_record(number))
            return origin._replace(unit=f"a window from {origin.unit}")
        if hasattr(source, "locate"):
            return self._finder.origin(*source.locate(number))
        match getattr(source, "samples", None):  # As torchvision's folders of pictures have
            case [(str(), _), *_] as samples if len(samples) == len(source):
                return Origin(samples[number][0])
        return (
            Origin("the dataset before its split", "row", number, is_own=False) if is_part else None
        )
