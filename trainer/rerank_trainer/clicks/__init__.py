"""Labels from behaviour logs: readers make a `ClickLog`, and `label_clicks` makes judgments of it."""

from rerank_trainer.clicks.labels import ClickLabels, label_clicks
from rerank_trainer.clicks.log import ClickLog
from rerank_trainer.clicks.own_log import read_click_store
from rerank_trainer.clicks.reading import read_click_files, read_click_indexes

__all__ = [
    "ClickLabels",
    "ClickLog",
    "label_clicks",
    "read_click_files",
    "read_click_indexes",
    "read_click_store",
]
