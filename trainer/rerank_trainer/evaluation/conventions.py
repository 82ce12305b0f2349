"""The choices on which evaluation tools disagree. The same scores can get an NDCG of 0.22 or 0.81."""

from dataclasses import dataclass
from typing import Literal

from rerank_server.core.errors import RerankError, suggest
from rerank_trainer.datasets.gains import Gain

_TIES = {
    "shuffled": "Ties keep the first stage's order, or else are shuffled",
    "id": "Ties go to the larger document id",
    "file": "Ties keep the file's order",
}


@dataclass(frozen=True)
class Convention:
    """One tool's way to measure.

    Attributes:
        gain: None follows the labels' scale.
        skips_empty: A query with nothing relevant is left out, rather than scored 0.
        cuts_at_hits: A list of fewer than k hits is measured as though k were its length.
        zeroes_short: A list of fewer than k hits has an NDCG of 0.
        spares_second: Rank r is discounted by log2(r) rather than by log2(r + 1).
    """

    name: str
    gain: Literal["exponential", "linear"] | None = None
    ties: Literal["shuffled", "id", "file"] = "shuffled"
    skips_empty: bool = False
    cuts_at_hits: bool = False
    zeroes_short: bool = False
    spares_second: bool = False

    def describe(self, gain: Gain) -> str:
        rules = {
            f"Convention: {self.name}": True,
            f"Gain: {gain.description}": True,
            _TIES[self.ties]: True,
            f"Queries with nothing relevant {'are left out' if self.skips_empty else 'score 0'}": True,
            "A list shorter than the cutoff is measured at its own length": self.cuts_at_hits,
            "A list shorter than the cutoff has an NDCG of 0": self.zeroes_short,
            "Ranks 1 and 2 are not discounted": self.spares_second,
        }
        return " ".join(f"{rule}." for rule, applies in rules.items() if applies)


OURS = Convention("ours", skips_empty=True)
CONVENTIONS = {
    convention.name: convention
    for convention in (
        OURS,
        Convention("trec_eval", "linear", "id"),
        Convention("rank_eval", "exponential", cuts_at_hits=True),
        Convention("letor", "exponential", "file", zeroes_short=True, spares_second=True),
    )
}


def find_convention(name: str) -> Convention:
    if convention := CONVENTIONS.get(name.lower().replace("-", "_").lstrip("_")):
        return convention
    raise RerankError(f'No convention is named "{name}". {suggest(name, CONVENTIONS)}')
