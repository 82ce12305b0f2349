"""Read a feature file in any format, and write one as Parquet or LETOR."""

import gzip
import itertools
from pathlib import Path

from rerank_server.core.errors import RerankError
from rerank_server.core.files import check_writable, replacing
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.input_files import kind_of
from rerank_trainer.datasets.stored import Starmap

LETOR_SUFFIXES = (".txt", ".letor", ".svm", ".svmlight", ".libsvm", ".dat")

# Each format is imported when it is met: LETOR needs numba and tables need Polars, and neither is quick.


def read_feature_file(
    path: Path,
    *,
    query_column: str | None = None,
    doc_column: str | None = None,
    grade_column: str | None = None,
    decimal_comma: bool | None = None,
    stream: bool | None = False,
    starmap: Starmap = itertools.starmap,
) -> RankingDataset:
    """Read LETOR or libsvm text, our Parquet, or a table of query id, label and numeric columns.

    The options apply to tables only. Other tools' LETOR features are named by number ("f1", "f2"), an
    omitted one is 0, and the provenance's "sparse" says whether the file omits any. A folder of Parquet
    files counts as one table.

    Args:
        stream: Leave the features in the file. None does so where it is Parquet, and large.
        starmap: Reads the pieces of a file that is streamed.
    """
    kind = "parquet" if path.is_dir() else kind_of(path)
    can_stream = kind == "parquet" and path.suffix.lower() != ".gz"
    if stream and not can_stream:
        raise RerankError(
            f"{path} cannot be streamed, since it is not plain Parquet. "
            "Convert it with `rerank features --data FILE --out FILE.parquet`."
        )
    if kind == "letor":
        from rerank_trainer.datasets.letor import read_letor

        dataset = read_letor(path)
    else:
        from rerank_trainer.datasets.feature_table import rows_of_table
        from rerank_trainer.datasets.streaming import is_large, stream_parquet
        from rerank_trainer.datasets.table_files import read_table
        from rerank_trainer.datasets.tables import TableOptions

        options = TableOptions(
            query_column=query_column,
            doc_column=doc_column,
            grade_columns=(grade_column,) if grade_column else (),
            decimal_comma=decimal_comma,
        )
        if stream or (stream is None and can_stream and is_large(path)):
            dataset = stream_parquet(path, options, starmap)
        elif path.is_dir():
            dataset = stream_parquet(path, options).in_memory()
        else:
            dataset = rows_of_table(read_table(path, options), options).to_dataset()
    if not dataset.feature_names:
        raise RerankError(f"{path} has judgments but no features. Log them with `rerank features`.")
    return dataset


def check_feature_file_name(path: Path) -> None:
    """Refuse a name that `write_feature_file` would refuse, before the work of logging is spent."""
    check_writable(path)
    name = path.name.lower()
    if not (name.endswith(".parquet") or name.removesuffix(".gz").endswith(LETOR_SUFFIXES)):
        raise RerankError(f"{path}: end the name with .parquet, or for LETOR with .txt or .txt.gz.")


def write_feature_file(dataset: RankingDataset, path: Path) -> None:
    """Write Parquet or LETOR, as the suffix says. `read_feature_file` gives the same dataset back."""
    check_feature_file_name(path)
    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            from rerank_trainer.datasets.parquet import write_parquet

            write_parquet(dataset, draft)
        else:
            from rerank_trainer.datasets.letor import letor_lines

            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wt", encoding="utf-8", errors="replace", newline="\n") as stream:
                stream.writelines(letor_lines(dataset))
