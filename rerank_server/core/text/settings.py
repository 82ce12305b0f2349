"""How rerank.yaml names a text model and the text that it reads, for a scorer and for a feature alike."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from rerank_server.core.request import FieldKind
from rerank_server.core.templates import PLACEHOLDER

Precision = Literal["auto", "float32"]
_Word = Annotated[str, Field(min_length=1)]


class DocumentText(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """How a document's fields become one text."""

    fields: tuple[_Word, ...] = Field((), description="Joined by spaces.")
    template: str | None = Field(None, description='Such as "{{title}}, directed by {{director}}".')

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.template is not None and self.fields:
            raise ValueError("use either fields or a template")
        if self.template is not None and not (self.paths and all(self.paths)):
            raise ValueError('a template must name fields, as in "{{title}}: {{overview}}"')
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.fields or PLACEHOLDER.findall(self.template or "")))


# What a plain string becomes when it is sent as a document.
PLAIN_TEXT = DocumentText(fields=("text",))


class _Named(BaseModel):
    text_model: _Word = Field(description="A name on the Hugging Face hub, or a folder.")


class TextSettings(DocumentText, _Named):
    max_tokens: int | None = Field(None, ge=8, description="Cut texts shorter than the model's own limit.")
    query_prefix: str | None = Field(None, description="In place of the model's own.")
    document_prefix: str | None = Field(None, description="In place of the model's own.")
    vector_field: _Word | None = Field(None, description="A field that holds each document's vector.")
    version: str | None = Field(None, description="Refuse any other version of the model.")
    vectors: Path | None = Field(None, description="A file that `rerank text embed` wrote.")
    cache_size: int = Field(50_000, ge=0, description="How many document vectors or pair scores are kept.")
    precision: Precision = "auto"

    def text_or(self, trained_on: DocumentText | None) -> DocumentText:
        """Return the text to read: as written here, or else as the model was trained, or else `text`."""
        if self.paths or self.vector_field:
            return DocumentText(fields=self.fields, template=self.template)
        return trained_on or PLAIN_TEXT

    def fields_read(self, trained_on: DocumentText | None = None) -> list[tuple[str, FieldKind]]:
        texts: list[tuple[str, FieldKind]] = [(path, "text") for path in self.text_or(trained_on).paths]
        return [*texts, (self.vector_field, "number")] if self.vector_field else texts
