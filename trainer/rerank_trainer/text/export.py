"""Writes a model as the folder that a server reads, and refuses one that it would serve wrongly."""

import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch

from rerank_server.core.errors import RerankError
from rerank_server.core.files import check_writable, replacing
from rerank_server.core.text.encoder import open_encoder
from rerank_server.core.text.manifest import (
    FLOAT32,
    INT8,
    TOKENIZER,
    WEIGHTS_SUFFIX,
    Manifest,
    Probe,
    is_text_model,
    read_manifest,
    write_manifest,
)
from rerank_server.core.text.tokens import padded
from rerank_trainer.text.originals import WEIGHTS
from rerank_trainer.text.probes import CALIBRATION, PROBES
from rerank_trainer.text.quantising import write_int8
from rerank_trainer.text.trainable import Trainable

_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "pooling_mask")


def check_replaceable(folder: Path) -> None:
    """Refuse a place where saving would destroy anything but an older text model."""
    check_writable(folder)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not is_text_model(folder)):
        raise RerankError(
            f"{folder} holds something other than a text model. Choose a new or an empty folder."
        )


def export(model: Trainable, folder: Path, *, with_weights: bool = False) -> Manifest:
    """`with_weights` adds what a further stage of training needs."""
    check_replaceable(folder)
    model.cpu().eval()
    with replacing(folder) as draft, _quietly():
        draft.mkdir()
        graph = model.fused_graph() or _traced(model)
        onnx.save(graph, draft / FLOAT32, save_as_external_data=True, location=FLOAT32 + WEIGHTS_SUFFIX)
        if not model.reading.trigram_buckets:  # DSSM's layers are too small to gain
            write_int8(draft / FLOAT32, draft / INT8, _samples(model))
        if tokenizer := model.tokenizer_file():
            (draft / TOKENIZER).write_text(tokenizer, encoding="utf-8")
        if with_weights:
            model.save_weights(draft / WEIGHTS)
        write_manifest(_manifest(model), draft)
        for path in draft.rglob("*"):  # the libraries leave weights readable by their owner alone
            path.chmod(draft.stat().st_mode & (0o777 if path.is_dir() else 0o666))
        try:
            open_encoder(draft, manifest := read_manifest(draft), "float32")
        except RerankError as error:
            raise RerankError(str(error).replace(str(draft), str(model.facts["base"]))) from error
    return manifest


def _samples(model: Trainable) -> list[dict[str, np.ndarray]]:
    reading = model.reading
    pairs = [(reading.query_prefix + query, reading.document_prefix + text) for query, text in CALIBRATION]
    inputs = pairs if reading.kind == "cross-encoder" else [text for pair in pairs for text in pair]
    arrays = [padded([tokens], reading.pad_id) for tokens in model.new_tokenizer()(inputs)]
    return [each | {"pooling_mask": each["attention_mask"]} for each in arrays]


def _manifest(model: Trainable) -> Manifest:
    digest = hashlib.sha256(model.reading.model_dump_json(exclude_defaults=True).encode())
    for weights in model.parameters():
        digest.update(weights.detach().contiguous().numpy().data)
    scores = model.original_scores(PROBES).tolist()
    return Manifest(
        **model.reading.model_dump(),
        version=digest.hexdigest()[:12],
        text=model.text,
        probes=[
            Probe(query=q, document=d, score=score) for (q, d), score in zip(PROBES, scores, strict=True)
        ],
        facts=model.facts,
    )


def _traced(model: Trainable) -> onnx.ModelProto:
    examples = tuple(torch.ones(2, 7, dtype=torch.int64) for _ in _INPUTS)
    examples[1].zero_()
    examples[2][1, 5:] = 0  # or else the trace may take a path that ignores padding
    try:
        program = torch.onnx.export(
            model,
            examples,
            input_names=_INPUTS,
            dynamic_shapes=[{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * len(_INPUTS),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RerankError(f"{model.facts['base']} cannot be exported ({reason}). Choose another.") from error
    assert program is not None
    graph = program.model_proto
    del graph.graph.value_info[:]  # the quantiser transposes some weights, and would trip over stale shapes
    return graph


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of many things that the probes settle."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
