"""Names and texts that the tests of text models share."""

from pathlib import Path

import numpy as np

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
STORED = Path(__file__).parents[1] / "stored"

QUERY = "what do pandas eat"
TEXTS = [
    "The harbour freezes in January.",
    "Giant pandas live almost entirely on bamboo shoots and leaves.",
    "pandas is a Python library for tables.",
    "Кошки едят рыбу. 熊猫吃竹子 🐼",
    "Koalas eat eucalyptus.",
    "Bears are omnivores. " + "They roam the hills in search of berries, roots and fish. " * 60,
]
DOCUMENTS = [{"text": text} for text in TEXTS]


def scores_of(reranker, query, documents, **options):
    """Return the scores in the documents' order."""
    ranking = reranker.rerank(query, documents, **options)
    return ranking.scores[np.argsort(ranking.order)]
