"""`rerank features`."""

from pathlib import Path

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.ray_options import DEFAULT_RAY, RayOptions, log_shards
from rerank_cli.output import JsonFlag, print_json, say
from rerank_server.core.errors import RerankError


def features(
    *,
    out: Path = Path("features.parquet"),
    source: DataOptions = DEFAULT_DATA,
    ray: RayOptions = DEFAULT_RAY,
    json: JsonFlag = False,
) -> None:
    """Log the features of judged documents to a file.

    Args:
        out: The file to write: .parquet, or .txt for LETOR.
    """
    from rerank_trainer.datasets.feature_files import check_feature_file_name, write_feature_file

    check_feature_file_name(out)
    if out.resolve() in {
        path.resolve() for path in (*(source.judgments or ()), source.data, source.split) if path
    }:
        raise RerankError(f"{out} is one of the files to read. Give --out another name.")
    with ray.workers() as workers, log_shards(workers) as shards:
        dataset, account = source.load(shards=shards)
        write_feature_file(dataset, out)
    if json:
        print_json({**account, "features": dataset.feature_names, "out": str(out)})
    else:
        say(f"Wrote {dataset.n_rows:,} rows of {len(dataset.feature_names)} features to {out}.")
