"""Our trainer and its peers behind one call. Each takes the same arrays and returns a scoring function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rerank_trainer.datasets.dataset import RankingDataset

Scorer = Callable[[np.ndarray], np.ndarray]
THREADS = 2
# How peers run "with their defaults": up to this many trees, stopping on the validation part.
MOST_TREES, PATIENCE = 1000, 50


def _qid(dataset: RankingDataset) -> np.ndarray:
    return np.repeat(np.arange(dataset.n_queries), dataset.sizes)


def ours(train: RankingDataset, valid: RankingDataset | None = None, **settings: Any) -> Scorer:
    from rerank_trainer import LambdaMARTRanker

    eval_set = valid and (valid.features, valid.labels, _qid(valid))
    ranker = LambdaMARTRanker(n_jobs=THREADS, **settings)
    return ranker.fit(train.features, train.labels, qid=_qid(train), eval_set=eval_set).predict


def lightgbm(
    train: RankingDataset,
    valid: RankingDataset | None = None,
    n_estimators: int = MOST_TREES,
    **settings: Any,
) -> Scorer:
    import lightgbm

    data = lightgbm.Dataset(train.features, train.labels, group=train.sizes)
    settings |= {"objective": "lambdarank", "num_threads": THREADS, "verbose": -1, "eval_at": 10}
    held = [data.create_valid(valid.features, valid.labels, group=valid.sizes)] if valid else []
    return lightgbm.train(
        settings | {"early_stopping_round": PATIENCE * len(held)}, data, n_estimators, held
    ).predict


def xgboost(train: RankingDataset, valid: RankingDataset | None = None, **settings: Any) -> Scorer:
    import xgboost

    if valid:
        settings |= {"n_estimators": MOST_TREES, "early_stopping_rounds": PATIENCE, "eval_metric": "ndcg@10"}
        held = {"eval_set": [(valid.features, valid.labels)], "eval_qid": [_qid(valid)], "verbose": False}
    else:
        settings, held = settings | {"grow_policy": "lossguide", "max_depth": 0}, {}
    ranker = xgboost.XGBRanker(objective="rank:ndcg", n_jobs=THREADS, **settings)
    return ranker.fit(train.features, train.labels, qid=_qid(train), **held).predict


def catboost(
    train: RankingDataset, valid: RankingDataset | None = None, max_leaves: int = 64, **settings: Any
) -> Scorer:
    import catboost

    train_pool, valid_pool = (
        part and catboost.Pool(part.features, part.labels, group_id=_qid(part)) for part in (train, valid)
    )
    settings |= {"depth": math.ceil(math.log2(max_leaves)), "thread_count": THREADS, "verbose": False}
    if valid:
        settings |= {"early_stopping_rounds": PATIENCE, "eval_metric": "NDCG:top=10;type=Exp"}
    ranker = catboost.CatBoostRanker(loss_function="YetiRank", allow_writing_files=False, **settings)
    return ranker.fit(train_pool, eval_set=valid_pool).predict


def ndcg_at_10(test: RankingDataset, score: Scorer) -> float:
    from rerank_trainer.datasets.gains import Gain
    from rerank_trainer.evaluation.offline import mean_metrics, rank_rows

    return (
        mean_metrics(rank_rows(test, np.asarray(score(test.features), np.float64), Gain("exponential")))[
            "ndcg@10"
        ]
        or 0.0
    )
