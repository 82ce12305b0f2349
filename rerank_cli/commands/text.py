"""`rerank text`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from rerank_cli.commands.data import DEFAULT_DATA, DataOptions
from rerank_cli.commands.judgments import DEFAULT_CONFIG, ConfigPath
from rerank_cli.commands.ray_options import DEFAULT_RAY, RayOptions
from rerank_cli.commands.results import print_metrics
from rerank_cli.output import JsonFlag, note, print_json, progress_bar, say
from rerank_server.core.errors import RerankError, suggest

if TYPE_CHECKING:
    import numpy as np

    from rerank_server.config import Config
    from rerank_server.core.text.matcher import Matcher
    from rerank_server.core.text.settings import DocumentText, TextSettings
    from rerank_trainer.datasets.dataset import RankingDataset
    from rerank_trainer.holdout import Parts
    from rerank_trainer.text.recipe import Recipe
    from rerank_trainer.text.trainable import Trainable

text_app = App(name="text", help="Export, fine-tune and distil text models, and embed documents ahead.")

RESERVED_FOR_TREES = 0.4
TREES = "trees"


@Parameter(name="*", group="The model")
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What the model is, and what it reads.

    Attributes:
        fields: The fields that make a document's text; by default those that the model was trained on.
        template: In place of fields, such as "{{title}}, directed by {{director}}".
        kind: What to make of a bare encoder, such as BERT.
        max_tokens: Cut texts shorter than the model's own limit.
        layers: Keep only this many of the transformer's layers.
        query_prefix: In place of the model's own.
        document_prefix: In place of the model's own.
    """

    fields: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None
    template: str | None = None
    kind: Literal["bi-encoder", "cross-encoder"] | None = None
    max_tokens: Annotated[int | None, Parameter(validator=validators.Number(gte=8))] = None
    layers: int | None = None
    query_prefix: str | None = None
    document_prefix: str | None = None

    def text(self) -> "DocumentText | None":
        from pydantic import TypeAdapter

        from rerank_server.core.text.settings import DocumentText
        from rerank_server.core.validation import validated

        written = {"fields": self.fields or (), "template": self.template}
        text = validated(TypeAdapter(DocumentText), written, "--fields and --template")
        return text if text.paths else None

    def load(self, name: str, base: Path = Path()) -> "Trainable":
        from rerank_trainer.text.originals import load_original

        text, model = self.text(), load_original(name, base, self.kind)
        if (self.max_tokens or 0) > model.reading.max_tokens:
            raise RerankError(f"{name} reads at most {model.reading.max_tokens} tokens. Lower --max-tokens.")
        changes = {key: getattr(self, key) for key in ("max_tokens", "query_prefix", "document_prefix")}
        model.reading = model.reading.model_copy(update={k: v for k, v in changes.items() if v is not None})
        model.text = text or model.text
        if self.layers is not None:
            model.keep_layers(self.layers)
        return model


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What fine-tuning and distilling share.

    Attributes:
        epochs: Passes over the queries; 1 by default. The best on the validation queries is kept.
        learning_rate: 0.00003 for a transformer and 0.001 for DSSM by default.
        batch_queries: 16 by default.
        frozen_layers: How many of the lowest layers stay as they are, which saves time.
        random_state: The seed.
    """

    epochs: int | None = None
    learning_rate: float | None = None
    batch_queries: int | None = None
    frozen_layers: int | None = None
    random_state: Annotated[int | None, Parameter(alias="--seed")] = None


DEFAULT_MODEL, DEFAULT_SCHEDULE = ModelOptions(), Schedule()


@text_app.command
def export(name: str, /, *, out: Path, options: ModelOptions = DEFAULT_MODEL, json: JsonFlag = False) -> None:
    """Write a model as a folder that is served without torch or a network.

    Args:
        name: A name on the Hugging Face hub, or a folder that sentence-transformers saved.
        out: The folder to write.
    """
    model = options.load(name)
    from rerank_trainer.text import export as exporting

    manifest = exporting.export(model, out)
    if json:
        print_json({"out": str(out), "kind": manifest.kind, "version": manifest.version})
    else:
        say(f"Wrote the {manifest.kind} to {out}.")


@text_app.command
def train(
    *,
    base: str,
    out: Path,
    source: DataOptions = DEFAULT_DATA,
    options: ModelOptions = DEFAULT_MODEL,
    schedule: Schedule = DEFAULT_SCHEDULE,
    loss: str | None = None,
    n_negatives: int | None = None,
    hard_share: float | None = None,
    refresh_every: int | None = None,
    test_share: float | None = None,
    reserve: float | None = None,
    folds: int | None = None,
    json: JsonFlag = False,
) -> None:
    """Fine-tune a bi-encoder or a cross-encoder on judgments, or train DSSM.

    Args:
        base: Where to start: a hub name, a folder, an earlier stage's --out, or "dssm".
        out: The folder to write.
        loss: pairwise (the default), pointwise or listwise, or a loss of the neural rankers by name.
        n_negatives: For each query in each epoch; 10 by default.
        hard_share: The share of those that are mined and not random; 0.7 by default.
        refresh_every: Mine anew after this many queries; 2000 by default, and 0 for never.
        test_share: Share of the queries to keep out of training; 0.2 by default.
        reserve: Share of the training queries to leave to the trees; 0.4 if a feature names --out, or else 0.
        folds: Also train this many twins, each without one fold, so that the trees can use every query.
    """
    from rerank_trainer.text.recipe import Recipe

    mining = {"n_negatives": n_negatives, "hard_share": hard_share, "refresh_every": refresh_every}
    recipe, config = Recipe.checked(**vars(schedule), **mining, loss=loss), source.load_config()
    model = options.load(base)
    from rerank_trainer.evaluation.held_out import unseen_test
    from rerank_trainer.text.export import check_replaceable
    from rerank_trainer.text.training import text_parts, train_text_model

    check_replaceable(out)
    if model.text is None:
        raise RerankError("Say which text the model reads, with --fields or --template.")
    if reserve is None:
        reserve = RESERVED_FOR_TREES if folds is None and _is_a_feature(config, out) else 0
    dataset, parts = _divided(source, test_share, recipe, with_features=False)
    parts, texts = text_parts(parts, reserve, recipe.random_state), _texts(config, model.text, dataset)
    note(
        f"Training on {parts.train.n_queries:,} queries"
        + (f"; {reserve:.0%} are left to the trees." if reserve else ".")
    )
    with progress_bar("Training", recipe.epochs * parts.train.n_queries * (folds or 1)) as advance:
        manifest = train_text_model(model, parts, texts, recipe, out, n_folds=folds, progress=advance)
    test = unseen_test(parts, manifest)
    scores = {"model": _scores(_matcher(out), test, texts)} if test else {}
    _report(out, manifest.facts["history"], parts, test, scores, json)


@text_app.command
def distil(
    *,
    teacher: str,
    out: Path,
    student: str | None = None,
    source: DataOptions = DEFAULT_DATA,
    options: ModelOptions = DEFAULT_MODEL,
    schedule: Schedule = DEFAULT_SCHEDULE,
    top: Annotated[int, Parameter(validator=validators.Number(gte=2, lte=1000))] = 32,
    test_share: float | None = None,
    json: JsonFlag = False,
) -> None:
    """Teach a fast model to rank like a slow one. The judgments give the queries, and measure the result.

    Args:
        teacher: A text model of the config, a hub name or a folder.
        out: The folder to write.
        student: A hub name, a folder, "dssm", or "trees" on the config's features. With --layers and no
            student, it is a thinner copy of the teacher.
        top: How many of each query's candidates the teacher scores.
        test_share: Share of the queries to keep out of training; 0.2 by default.
    """
    from rerank_server.core.model_store import check_replaceable as check_for_trees
    from rerank_server.core.model_store import save_model
    from rerank_trainer.evaluation.held_out import unseen_test
    from rerank_trainer.evaluation.offline import score_rows
    from rerank_trainer.text.distilling import distil_trees, inherited_facts, teacher_logits
    from rerank_trainer.text.recipe import Recipe
    from rerank_trainer.text.served import plain_matcher

    if student is None and options.layers is None:
        raise RerankError("Name a --student, or give --layers for a thinner copy of the teacher.")
    recipe, config = Recipe.checked(**vars(schedule)), source.load_config()
    settings, folder = _configured(config, teacher)
    expert = plain_matcher(settings, folder)
    known = expert.encoder.manifest
    text = settings.text_or(known.text or options.text())
    if student == TREES:
        check_for_trees(out)
    else:
        model = options.load(student) if student else options.load(settings.text_model, folder)
        from rerank_trainer.text.export import check_replaceable

        check_replaceable(out)
    dataset, parts = _divided(source, test_share, recipe, with_features=student == TREES)
    texts = _texts(config, text, dataset)

    if student == TREES:
        trees = distil_trees(parts.train, _scores(expert, parts.train, texts, top), recipe.random_state)
        trees.facts["seen_queries"] = inherited_facts(trees.facts, known.facts)["seen_queries"]
        save_model(trees, out)
        history, test = [], unseen_test(parts, trees)
        scores = {"model": score_rows(test, trees)} if test else {}
    else:
        from rerank_trainer.text.lessons import Taught
        from rerank_trainer.text.training import text_parts, train_text_model

        parts = text_parts(parts, 0, recipe.random_state)
        logits = teacher_logits(parts.train, _scores(expert, parts.train, texts, top))
        model.text, model.facts = options.text() or text, inherited_facts(model.facts, known.facts)
        own = texts if model.text == text else _texts(config, model.text, dataset)
        with progress_bar("Training", recipe.epochs * parts.train.n_queries) as advance:
            lessons = Taught(parts.train, own, logits)
            manifest = train_text_model(model, parts, own, recipe, out, lessons=lessons, progress=advance)
        history, test = manifest.facts["history"], unseen_test(parts, manifest)
        scores = {"model": _scores(_matcher(out), test, own)} if test else {}
    _report(
        out, history, parts, test, scores | ({"teacher": _scores(expert, test, texts)} if test else {}), json
    )


@text_app.command
def embed(
    *, config: ConfigPath = DEFAULT_CONFIG, ray: RayOptions = DEFAULT_RAY, json: JsonFlag = False
) -> None:
    """Embed the whole index for each model and feature that names a `vectors` file.

    A later run embeds only the documents that are new or edited.
    """
    from rerank_server.config import load_config
    from rerank_trainer.text.embedding import embed_index

    loaded = load_config(config)
    with ray.workers() as workers:
        written = embed_index(loaded, progress_bar, workers)
    if json:
        print_json({"files": {str(path): counts._asdict() for path, counts in written.items()}})
    for path, counts in () if json else written.items():
        say(f"Wrote {counts.n_vectors:,} vectors to {path}, of which {counts.n_embedded:,} are new.")


def _is_a_feature(config: "Config", out: Path) -> bool:
    names = (getattr(kind, "text_model", None) for kind in config.features.values())
    return out.resolve() in {config.resolve(Path(name)).resolve() for name in names if name}


def _configured(config: "Config", name: str) -> "tuple[TextSettings, Path]":
    """Return a text model's settings, and the folder from which their paths count."""
    from rerank_server.core.text.locating import names_text_model
    from rerank_server.core.text.settings import TextSettings
    from rerank_server.scoring.sources import text_settings

    if name in config.models and (settings := text_settings(config.models[name], config.path.parent)):
        return settings, config.path.parent
    if names_text_model(name, Path()):
        return TextSettings(text_model=name), Path()
    raise RerankError(
        f'"{name}" is no text model: give a folder, a hub name or a name in {config.path}. '
        f"{suggest(name, set(config.models) - {name})}"
    )


def _divided(
    source: DataOptions, test_share: float | None, recipe: "Recipe", *, with_features: bool
) -> "tuple[RankingDataset, Parts]":
    from rerank_trainer.holdout import divide

    dataset, _ = source.load(with_features=with_features)
    return dataset, divide(dataset, test_share, recipe.random_state)


def _texts(config: "Config", text: "DocumentText", dataset: "RankingDataset") -> dict[str, str]:
    from rerank_trainer.cluster.connection import Cluster
    from rerank_trainer.cluster.documents import fetch_texts
    from rerank_trainer.text.candidates import doc_ids_of

    doc_ids = dict.fromkeys(doc_ids_of(dataset))
    with progress_bar("Reading documents", len(doc_ids)) as advance:
        return fetch_texts(Cluster(config), text, doc_ids, advance)


def _matcher(folder: Path) -> "Matcher":
    from rerank_server.core.text.settings import TextSettings
    from rerank_trainer.text.served import plain_matcher

    return plain_matcher(TextSettings(text_model=str(folder)), Path())


def _scores(
    matcher: "Matcher", dataset: "RankingDataset", texts: dict[str, str], top: int = 1000
) -> "np.ndarray":
    from rerank_trainer.text.served import served_scores

    with progress_bar(f"Scoring with {matcher.settings.text_model}", dataset.n_queries) as advance:
        return served_scores(matcher, dataset, texts, top=top, progress=advance)


def _report(
    out: Path,
    history: list[float],
    parts: "Parts",
    test: "RankingDataset | None",
    scores: "dict[str, np.ndarray]",
    json: bool,
) -> None:
    import numpy as np

    from rerank_trainer.datasets.gains import choose_gain
    from rerank_trainer.evaluation.held_out import HeldOut
    from rerank_trainer.evaluation.offline import rank_offline

    metrics: dict[str, Any] = {"validation": {"ndcg@10": max(history)}} if history else {}
    if test:
        known, gain = (
            {name: np.nan_to_num(each, nan=-np.inf) for name, each in scores.items()},
            choose_gain(parts.labels),
        )
        metrics["test"] = HeldOut(test, rank_offline(test, known, gain), gain).to_json()
    if json:
        print_json({"out": str(out), "metrics": metrics, "history": history})
        return
    say(f"Saved the model to {out}.")
    if history:
        say(
            f"Validation ndcg@10: {history[0]:.4f} at the start, {max(history[1:]):.4f} after the best epoch."
        )
        if max(history[1:]) < history[0]:
            say("Training did not help, so the saved weights are those of the start.")
    if test:
        say(f"On {test.n_queries:,} held-out queries:")
        print_metrics(metrics["test"]["rankers"])
