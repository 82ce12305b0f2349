"""Judgment lists, read from the formats that teams keep them in."""

from rerank_trainer.judgments.merging import Dropped, Judgments
from rerank_trainer.judgments.reading import read_judgments, workbench_judgments

__all__ = ["Dropped", "Judgments", "read_judgments", "workbench_judgments"]
