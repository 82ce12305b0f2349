"""A model's features, in order, and how a request becomes their matrix."""

from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from pydantic import TypeAdapter

from rerank_server.core.document_fields import DocumentFields
from rerank_server.core.errors import DeadlineError, FeatureMismatchError, RerankError, located, suggest
from rerank_server.core.features.definitions import (
    AnyDefinition,
    Definition,
    FieldFeature,
    QueryFeature,
    RelativeFeature,
    TextFeature,
)
from rerank_server.core.limits import MAX_NAME_CHARACTERS, check_limit
from rerank_server.core.request import READY_MADE, FieldKind, RankRequest
from rerank_server.core.validation import validated

if TYPE_CHECKING:
    from rerank_server.core.text.matcher import BiEncoderMatcher, Matcher

_DEFINITIONS: TypeAdapter[dict[str, Any]] = TypeAdapter(dict[str, AnyDefinition | None])


class Window(NamedTuple):
    """A search's top hits, and at least those of their features that others compare with."""

    request: RankRequest
    features: np.ndarray
    names: tuple[str, ...]


class _Binding(NamedTuple):
    """Which features are copied from which of a request's columns, and which are left to compute.

    The first of the `rest` are numbers under the `keys`, at a document's top level.
    """

    targets: np.ndarray
    sources: np.ndarray
    rest: list[int]
    keys: list[str]


class FeatureSet:
    """Features by name. One without a definition must arrive ready-made, under its name.

    The paths of text models count from `base`.
    """

    def __init__(self, definitions: Mapping[str, Definition | None], base: Path = Path()) -> None:
        self.definitions, self.base = dict(definitions), base
        self.names = tuple(self.definitions)
        for name, definition in self.definitions.items():
            if isinstance(definition, RelativeFeature):
                self._check_relative(name, definition.relative)
        self._bind = lru_cache(maxsize=16)(self._bind_columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureSet.from_json, (self.to_json(), "features"), {"base": self.base}

    def _check_relative(self, name: str, other: str) -> None:
        if other not in self.definitions:
            raise RerankError(
                f'features.{name}.relative: no feature is named "{other}". {suggest(other, self.names)}'
            )
        if isinstance(self.definitions[other], RelativeFeature) or other in self.categorical:
            raise RerankError(
                f'features.{name}.relative: "{other}" is itself relative or a category. Name a number.'
            )

    @classmethod
    def from_json(cls, written: Any, where: str) -> "FeatureSet":
        return cls(validated(_DEFINITIONS, written, where))

    def to_json(self) -> dict[str, Any]:
        return {name: definition and definition.written() for name, definition in self.definitions.items()}

    @property
    def categorical(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.definitions.items() if getattr(kind, "categorical", False))

    @cached_property
    def for_window(self) -> "FeatureSet":
        """The part that is needed of a window, to compute the features of documents outside it."""
        compared = {kind.relative for kind in self.definitions.values() if isinstance(kind, RelativeFeature)}
        needed = {
            name: kind
            for name, kind in self.definitions.items()
            if name in compared or getattr(kind, "feedback", False)
        }
        return FeatureSet(needed, self.base)

    @property
    def looks_across_list(self) -> bool:
        return bool(self.for_window.names)

    @property
    def queries(self) -> dict[str, dict[str, Any]]:
        """The templates that the shard scores, by the column under which each must arrive."""
        return {
            f"{name}@{definition.digest()}": definition.query
            for name, definition in self.definitions.items()
            if isinstance(definition, QueryFeature)
        }

    @property
    def fields(self) -> list[tuple[str, FieldKind]]:
        """The fields that the shard reads."""
        defined = filter(None, self.definitions.values())
        return list(dict.fromkeys(read for definition in defined for read in definition.all_reads()))

    @cached_property
    def matchers(self) -> "dict[str, Matcher]":
        """The models of the text features, which load on first use."""
        if not (
            texts := {name: kind for name, kind in self.definitions.items() if isinstance(kind, TextFeature)}
        ):
            return {}
        from rerank_server.core.text.matcher import open_matcher

        matchers = {}
        for name, definition in texts.items():
            with located(f"features.{name}"):
                matchers[name] = open_matcher(definition, self.base)
        return matchers

    def with_text_settings(self, changes: Mapping[str, Mapping[str, Any]]) -> "FeatureSet":
        """Return the set with some keys of some text features changed."""
        changed = {
            name: definition.model_copy(update=changes[name])
            if definition and name in changes
            else definition
            for name, definition in self.definitions.items()
        }
        return FeatureSet(changed, self.base)

    def pinned(self) -> "FeatureSet":
        """Return the set with its text models' versions, so that what learns from it notices a change."""
        return self.with_text_settings(
            {name: {"version": each.encoder.manifest.version} for name, each in self.matchers.items()}
        )

    def compute(
        self, request: RankRequest, window: Window | None = None, categorical: Collection[str] = ()
    ) -> np.ndarray:
        """Return float32[n_candidates, n_features].

        Relative features compare with the candidates themselves, or with `window`, for judged documents
        that lie beyond the search's top hits. `categorical` names the
        features without a definition that the model reads as categories.
        """
        matrix, n_candidates = request.matrix, len(request.ids)
        if not n_candidates:
            return np.empty((0, len(self.names)), np.float32)
        if request.columns == self.names or (matrix.shape[1] and not request.columns):
            return matrix
        binding = self._bind(request.columns)
        features = np.empty((n_candidates, len(self.names)), np.float32)
        features[:, binding.targets] = matrix[:, binding.sources]
        among, rest = window or Window(request, features, self.names), binding.rest
        with np.errstate(over="ignore", invalid="ignore"):
            fields = request.fields if binding.keys else None
            if (
                isinstance(fields, DocumentFields)
                and (numbers := fields.plain_numbers(binding.keys)) is not None
            ):
                features[:, rest[: len(numbers)]], rest = numbers.T, rest[len(numbers) :]
            for position in rest:
                name = self.names[position]
                features[:, position] = self._derive(name, request, features, among, categorical)
        return features

    def _derive(
        self,
        name: str,
        request: RankRequest,
        features: np.ndarray,
        window: Window,
        categorical: Collection[str],
    ) -> np.ndarray | float:
        definition = self.definitions[name]
        # A document's field may share its name with a defined feature, and mean something else.
        for path in (READY_MADE + name, *([] if definition else [name])) if request.whole_documents else ():
            if request.fields.get((path, "text")):
                is_categorical = name in categorical or name in self.categorical
                return FieldFeature(field=path, categorical=is_categorical).compute(request)
        if isinstance(definition, RelativeFeature):
            own, among = (names.index(definition.relative) for names in (self.names, window.names))
            return definition.compare(features[:, own], window.features[:, among])
        if isinstance(definition, TextFeature):
            return self._match(name, definition, request, window.request)
        if definition and not isinstance(definition, QueryFeature):
            return definition.compute(request)
        remedy = "Pass it in `features`." if request.whole_documents else "Run `rerank deploy` again."
        raise FeatureMismatchError(f'The model needs the feature "{name}", which the request lacks. {remedy}')

    def _match(
        self, name: str, definition: TextFeature, request: RankRequest, window: RankRequest
    ) -> np.ndarray:
        matcher = self.matchers[name]
        if definition.feedback:
            matches = cast("BiEncoderMatcher", matcher).feedback(request, window, request.deadline)
        else:
            matches = matcher.match(request, deadline=request.deadline)
        if matches.is_late.any():
            raise DeadlineError(
                f'The deadline came before the feature "{name}" had read every document. '
                "Allow more time, embed the documents ahead, or put the model last in a cascade."
            )
        return matches.scores

    def _bind_columns(self, columns: tuple[str, ...]) -> _Binding:
        check_limit(max(map(len, columns), default=0), MAX_NAME_CHARACTERS, "characters in a column's name")
        position_of = {column: position for position, column in enumerate(columns)}
        if len(position_of) < len(columns):
            raise RerankError("The request names a column twice.")
        pinned = {column.rpartition("@")[0]: column for column in columns if "@" in column}
        expected = {column.rpartition("@")[0]: column for column in self.queries}
        sources = {}
        for target, (name, definition) in enumerate(self.definitions.items()):
            accepted = (expected.get(name) if definition else pinned.get(name), name)
            if column := next((column for column in accepted if column in position_of), None):
                sources[target] = position_of[column]
            elif name in pinned and name in expected:
                raise FeatureMismatchError(
                    f'The pipeline defines the feature "{name}" otherwise than the model was trained on. '
                    "Train again, or deploy the model's own config."
                )
        rest = [target for target in range(len(self.names)) if target not in sources]
        kinds = list(self.definitions.values())
        reads = {target: kind.reads() for target in rest if isinstance(kind := kinds[target], FieldFeature)}
        keys = {
            target: path for target, (path, kind) in reads.items() if kind == "number" and "." not in path
        }
        rest.sort(key=lambda target: (target not in keys, isinstance(kinds[target], RelativeFeature)))
        targets, columns_read = (np.array(list(each), np.intp) for each in (sources, sources.values()))
        return _Binding(targets, columns_read, rest, list(keys.values()))

    def defined_by(self, configured: "FeatureSet") -> "FeatureSet":
        """Return these features with a config's definitions, which must agree with any that they have."""
        configured = configured.with_text_settings(
            {
                name: {"version": own.version}
                for name, own in self.definitions.items()
                if isinstance(own, TextFeature)
                and getattr(configured.definitions.get(name), "version", "") is None
            }
        )
        for name, own in self.definitions.items():
            theirs = configured.definitions.get(name)
            if theirs is None:
                raise FeatureMismatchError(f'it needs the feature "{name}", which is not under `features`')
            if own is not None and own != theirs:
                raise FeatureMismatchError(
                    f'it was trained with "{name}" as {own.written()}, but that is now {theirs.written()}'
                )
        return FeatureSet({name: configured.definitions[name] for name in self.names}, configured.base)
