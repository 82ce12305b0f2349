"""An index's mapping, field by field."""

from collections.abc import Iterator, Mapping
from typing import Any

DATE_TYPES = {"date", "date_nanos"}


class IndexFields:
    """Attributes:
    settings: Each field's own mapping, by its dotted path. Multi-fields are among them.
    """

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        walked = list(_walk(mapping.get("properties", {}), "", None))
        self.settings = {path: settings for path, settings, _ in walked}
        self._parents = {path: parent for path, _, parent in walked if parent}
        self._copies = {path: settings["copy_to"] for path, settings, _ in walked if "copy_to" in settings}

    def type_of(self, path: str) -> str | None:
        settings = self.settings.get(self._through_alias(path))
        return None if settings is None else settings.get("type", "object")

    def sources_of(self, path: str) -> list[str]:
        """Return the paths in `_source` that feed a field: through an alias, a multi-field or `copy_to`."""
        target = self._parents.get(own := self._through_alias(path), own)
        copied = [source for source, targets in self._copies.items() if target in targets]
        return list(dict.fromkeys([path, target, *copied]))

    def _through_alias(self, path: str) -> str:
        return self.settings.get(path, {}).get("path", path)


def _walk(
    properties: Mapping[str, Any], prefix: str, parent: str | None
) -> Iterator[tuple[str, Any, str | None]]:
    for name, settings in properties.items():
        yield (path := prefix + name), settings, parent
        yield from _walk(settings.get("properties", {}), f"{path}.", None)
        yield from _walk(settings.get("fields", {}), f"{path}.", path)
