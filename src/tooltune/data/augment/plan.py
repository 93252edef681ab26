"""Which augmentations a set's rows get."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tooltune.config import AugmentSettings
from tooltune.data.build import BuiltData


class Shares(NamedTuple):
    distractors: float = 0
    refusals: float = 0
    mask_names: float = 0
    reorder: float = 0
    repeats: float = 0


# A set of tools is a catalogue when this share of the rows with tools lists it, and this many.
_CATALOGUE_SHARE = 0.1
_CATALOGUE_ROWS = 5


@dataclass(frozen=True)
class Plan:
    settings: AugmentSettings
    catalogues: set[frozenset[str]]
    catalogue_rows: int
    varied_rows: int

    @classmethod
    def of(cls, built: BuiltData, settings: AugmentSettings) -> Plan:
        listings = Counter(
            frozenset(names) for batch in built.columns(built.train) for names in batch["tools"].to_pylist() if names
        )
        least = max(_CATALOGUE_ROWS, _CATALOGUE_SHARE * listings.total())
        catalogues = {names for names, count in listings.items() if count >= least or len(listings) == 1}
        catalogue_rows = sum(listings[names] for names in catalogues)
        return cls(settings, catalogues, catalogue_rows, listings.total() - catalogue_rows)

    def shares_for(self, tool_names: Iterable[str]) -> Shares:
        names = frozenset(tool_names)
        return self._shares(is_varied=names not in self.catalogues) if names else Shares()

    def _shares(self, *, is_varied: bool) -> Shares:
        is_chosen = self.settings.mode == "all" or (self.settings.mode == "auto" and is_varied)
        return Shares(**self.settings.model_dump(include=set(Shares._fields))) if is_chosen else Shares()

    @property
    def _groups(self) -> list[tuple[int, str, Shares]]:
        groups = [
            (self.catalogue_rows, "share a fixed catalogue", self._shares(is_varied=False)),
            (self.varied_rows, "have varied tools", self._shares(is_varied=True)),
        ]
        return [group for group in groups if group[0]]

    @property
    def changes_rows(self) -> bool:
        return any(any(shares) for *_, shares in self._groups)

    def describe(self) -> str:
        def treatment(shares: Shares) -> str:
            chosen = [f"{name} {share:.0%}" for name, share in shares._asdict().items() if share]
            return f"get {', '.join(chosen)}" if chosen else "stay as they are"

        lines = [f"{rows} training rows {kind} and {treatment(shares)}" for rows, kind, shares in self._groups]
        if self.catalogue_rows and self.settings.mode == "auto" and self.settings.model_fields_set - {"mode"}:
            lines[0] += " (augment.mode=all would change them too)"
        return "; ".join(lines) or "no training row has tools"
