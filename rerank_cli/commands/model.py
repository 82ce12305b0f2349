"""`rerank model`: inspect, import and export."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import App, Parameter

from rerank_cli.output import JsonFlag, note, print_json, print_table, say
from rerank_server.core.errors import FeatureMismatchError, RerankError, suggest
from rerank_server.core.files import replacing

if TYPE_CHECKING:
    from rerank_server.core.model import Model

model_app = App(name="model", help="Inspect and exchange models.", default_parameter=Parameter(negative=""))

_N_REASONS = 4
_BULKY_FACTS = ("history", "effects", "fronts", "missing_shares", "seen_queries")


@model_app.command
def show(
    path: Path, *, data: Path | None = None, query_id: str | None = None, as_json: JsonFlag = False
) -> None:
    """Describe a model, or explain its scores for one query.

    Args:
        path: A model folder, or a LightGBM, XGBoost or RankLib file.
        data: A feature file. One query's rows are ranked, with each feature's contribution.
        query_id: Which query of the feature file; the first by default.
    """
    from rerank_server.core.model_store import load_model

    if query_id is not None and data is None:
        raise RerankError("--query-id picks a query from a feature file. Name the file with --data.")
    model = load_model(path)
    result = _describe(model) | ({"explanation": _explain(model, data, query_id)} if data else {})
    if as_json:
        print_json(result)
    elif data:
        _print_explanation(result["explanation"])
    else:
        _print_description(result)


@model_app.command(name="import")
def import_(
    file: Path,
    *,
    out: Path,
    features: str | None = None,
    config: Path | None = None,
    match: Literal["name", "position"] | None = None,
    missing_as_zero: bool = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn a LightGBM, XGBoost, RankLib or LTR plugin model into a model folder.

    Args:
        file: The model, in any of these formats.
        out: The folder to write.
        features: The features' names in the order of training, with commas between them.
        config: A rerank.yaml whose `features` define the model's. It names them too, unless --features does.
        match: How the names find the model's features. By default by name, and by position where the
            file only numbers them.
        missing_as_zero: Read a missing value as 0, as the LTR plugin did up to OpenSearch 3.1.
    """
    from rerank_server.config import load_config
    from rerank_server.core.importers import adapting
    from rerank_server.core.model_store import load_trees, save_model

    model, settings = load_trees(file), load_config(config) if config else None
    names = list(settings.require("features")) if settings else None
    if features is not None:
        names = [name.strip() for name in features.split(",") if name.strip()]
    if names is not None:
        model = adapting.with_feature_names(model, names, match=match)
    elif match:
        raise RerankError("--match needs names to match. Give them with --features or --config.")
    if settings:
        try:
            model = adapting.with_definitions(model, settings.feature_set)
        except FeatureMismatchError as error:
            raise FeatureMismatchError(f"{file} does not fit {config}: {error}.") from None
    if missing_as_zero:
        model = adapting.reading_missing_as_zero(model)
    save_model(model, out)
    if as_json:
        print_json({"out": str(out), **_describe(model)})
    else:
        say(f"Wrote {out}: {model.forest.n_trees:,} trees on {len(model.feature_names):,} features.")


@model_app.command
def export(
    path: Path,
    *,
    format: str,
    out: Path,
    name: str | None = None,
    opensearch_version: str | None = None,
    never_missing: bool = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a model, and its feature set, as requests for the OpenSearch LTR plugin.

    Args:
        path: A model folder, or a LightGBM, XGBoost or RankLib file.
        format: xgboost, xgboost-raw or ranklib.
        out: The file for the `_createmodel` body. The feature set goes beside it, as NAME.featureset.json.
        name: The model's name in the plugin; by default that of the file written.
        opensearch_version: The version that will score, for a model that does not define its features.
            By default the one that it was trained on, or else any from 3.2.
        never_missing: Vouch that your own feature set gives every feature a value for every document.
    """
    from rerank_server.core.model_store import load_trees
    from rerank_trainer.exchange.export import export_model

    if out.is_dir() or path.resolve() in (out.resolve(), out.resolve().parent):
        raise RerankError(f"{out} is a folder, or part of the model. Name another file with --out.")
    model, name = load_trees(path), name or out.stem
    version = opensearch_version or model.facts.get("opensearch_version")
    exported = export_model(model, format, name=name, opensearch_version=version, never_missing=never_missing)
    set_file = out.with_suffix(".featureset.json") if exported.feature_set else None
    for target, body in ((out, exported.model), (set_file, exported.feature_set)):
        if target:
            with replacing(target) as draft:
                draft.write_text(json.dumps(body, indent=2) + "\n", encoding="utf-8")
    if (growth := exported.n_nodes / (len(model.forest.nodes) + 1)) > 2:
        note(
            f"Routing missing values on OpenSearch 3.2 to 3.7 makes the trees {growth:.0f} times larger. "
            "--opensearch-version 3.8 or --never-missing avoids that, where it is true."
        )
    if as_json:
        files = {"model": str(out), "feature_set": set_file and str(set_file)}
        print_json(vars(exported) | files)
        return
    if set_file:
        say(f"POST /_ltr/_featureset/{name} with {set_file}")
    else:
        note(f"The model defines no features. Your feature set must list: {', '.join(exported.features)}.")
    say(f"POST /_ltr/_featureset/{name if set_file else 'YOUR_SET'}/_createmodel with {out}")
    say(f"Scores are this model's plus {exported.score_offset:.6g}.")
    say(f"OpenSearch versions on which they match: {exported.opensearch_versions}.")


def _describe(model: "Model") -> dict[str, Any]:
    shares = {measure: model.importance(measure) for measure in model.importances()}
    features = [
        {"name": name, "definition": definition, **{measure: shares[measure][name] for measure in shares}}
        for name, definition in model.features.to_json().items()
    ]
    facts = {key: value for key, value in model.facts.items() if key not in _BULKY_FACTS}
    trees = {}
    if forest := getattr(model, "forest", None):
        trees = {"n_trees": forest.n_trees, "n_leaves": (len(forest.nodes) + forest.n_trees) // 2}
    return {
        "model": model.summary,
        **trees,
        "n_features": len(features),
        "features": sorted(features, key=lambda feature: [-feature[measure] for measure in shares]),
        "facts": facts,
    }


def _print_description(model: dict[str, Any]) -> None:
    leaves = f", {model['n_leaves']:,} leaves" if "n_leaves" in model else ""
    say(f"{model['model']}{leaves}, {model['n_features']:,} features")
    for key, value in model["facts"].items():
        if value not in (None, [], {}):
            say(f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
    say("")
    # Imported files may lack definitions, gains or covers.
    features = model["features"]
    words = ["name", *(["definition"] if any(feature["definition"] for feature in features) else [])]
    measures = [key for key in list(features[0])[2:] if any(feature[key] for feature in features)]
    rows = (
        [feature["name"], json.dumps(feature["definition"], ensure_ascii=False)][: len(words)]
        + [f"{feature[measure]:.1%}" for measure in measures]
        for feature in features
    )
    print_table(["feature", *words[1:], *measures], rows, numeric_from=len(words))


def _explain(model: "Model", path: Path, query_id: str | None) -> dict[str, Any]:
    import numpy as np

    from rerank_trainer.datasets.feature_files import read_feature_file
    from rerank_trainer.datasets.matching import columns_for

    dataset = read_feature_file(path)
    ids = [str(each) for each in dataset.query_ids]
    if query_id is not None and query_id not in ids:
        raise RerankError(f'{path} has no query "{query_id}". {suggest(query_id, ids)}')
    query = 0 if query_id is None else ids.index(query_id)
    start = dataset.offsets[query]
    try:
        columns = columns_for(dataset.take(np.arange(len(ids)) == query), model)
    except FeatureMismatchError as error:
        advice = "`rerank model import --features` renames a model's features."
        raise FeatureMismatchError(f"{path}: {error} {advice}") from None
    scores, explanation = model.score(columns), model.explain(columns)
    used = {
        name for measure in model.importances() for name, share in model.importance(measure).items() if share
    }
    hits = [
        {
            "doc_id": f"row {row + 1}" if dataset.doc_ids is None else str(dataset.doc_ids[start + row]),
            "label": float(dataset.labels[start + row]),
            "score": float(scores[row]),
            "features": {
                name: {"value": float(value) if np.isfinite(value) else None, "contribution": float(share)}
                for name, value, share in zip(
                    explanation.features, explanation.values[row], explanation.contributions[row], strict=True
                )
                if name in used
            },
        }
        for row in np.argsort(-scores, kind="stable")
    ]
    return {"query_id": ids[query], "base": explanation.base, "hits": hits}


def _print_explanation(explanation: dict[str, Any]) -> None:
    def reasons(hit: dict[str, Any]) -> str:
        shares = {name: feature["contribution"] for name, feature in hit["features"].items()}
        largest = sorted(filter(shares.get, shares), key=lambda name: -abs(shares[name]))[:_N_REASONS]
        return ", ".join(f"{name} {shares[name]:+.3f}" for name in largest)

    say("Query {query_id}. A score is {base:.4f} plus the features' contributions.".format_map(explanation))
    rows = (
        (rank, hit["doc_id"], f"{hit['label']:g}", f"{hit['score']: .4f}", reasons(hit))
        for rank, hit in enumerate(explanation["hits"], start=1)
    )
    print_table(("rank", "document", "label", "score", "largest contributions"), rows, numeric_from=None)
