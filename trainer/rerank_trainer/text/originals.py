"""Loads a model as its makers published it, or as an earlier stage of training left it."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import errors, snapshot_download

from rerank_server.core.errors import RerankError
from rerank_server.core.text.locating import find
from rerank_server.core.text.manifest import Kind, is_text_model, read_manifest
from rerank_trainer.extras import require

if TYPE_CHECKING:
    from rerank_trainer.text.trainable import Trainable

DSSM = "dssm"
# In a trained model's folder: what a further stage of training starts from.
WEIGHTS = "weights"

_DESCRIPTIONS = ("config.json", "modules.json", "config_sentence_transformers.json")
# These families need prefixes that only their model cards state.
_PREFIXES = {
    r"e5-(small|base|large)(?!-instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
}


def load_original(name: str, base: Path, kind: Kind | None = None) -> "Trainable":
    """Load a hub name, a folder or "dssm". `kind` makes either kind of a bare encoder, such as BERT."""
    source = DSSM if name == DSSM else find(name, base)
    if source == DSSM:
        require("neural")
        from rerank_trainer.text.dssm import Dssm

        return Dssm()
    if isinstance(source, Path) and is_text_model(source):
        return _trained(source)
    network, modules, settings = _descriptions(source)
    if foreign := [each for each in modules or () if not _is_built_in(each)]:
        raise RerankError(
            f"{name} brings code of its own ({foreign[0]}), which is never run. Choose another."
        )
    is_classifier = "ForSequenceClassification" in str(network.get("architectures"))
    is_pairwise = settings.get("model_type") == "CrossEncoder" or (is_classifier and not modules)
    known_as = f"{name} {network.get('_name_or_path')}".lower()
    prefixes = next((pair for family, pair in _PREFIXES.items() if re.search(family, known_as)), ("", ""))
    require("text")
    from rerank_trainer.text.pretrained import load_pretrained

    model = load_pretrained(str(source), kind or ("cross-encoder" if is_pairwise else "bi-encoder"), prefixes)
    model.facts = {"base": name}
    return model


def _is_built_in(module: Any) -> bool:
    return isinstance(module, dict) and str(module.get("type")).startswith("sentence_transformers.")


def _descriptions(source: Path | str) -> list[Any]:
    """These small files come first, so that a wrong name is refused before torch has loaded."""
    try:
        folder = Path(
            source if isinstance(source, Path) else snapshot_download(source, allow_patterns=[*_DESCRIPTIONS])
        )
    except (OSError, errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise RerankError(
            f'There is no folder "{source}", and the Hugging Face hub has no such model or cannot be '
            f"reached ({type(error.__cause__ or error).__name__}). Check the name and the network, and set "
            "HF_TOKEN for a private model. Without a network, name a folder from `rerank text export`."
        ) from error
    found = []
    for path, shape in zip((folder / name for name in _DESCRIPTIONS), (dict, list, dict), strict=True):
        try:
            found.append(json.loads(path.read_bytes()) if path.exists() else shape())
        except (OSError, ValueError, RecursionError):
            found.append(None)
        if not isinstance(found[-1], shape):
            raise RerankError(f"{path} is damaged. Copy or download the model again.")
    return found


def _trained(folder: Path) -> "Trainable":
    manifest = read_manifest(folder)
    if not (folder / WEIGHTS).is_dir():
        raise RerankError(
            f"{folder} has no weights to train. Name its original, {manifest.facts.get('base')}."
        )
    model = load_original(DSSM if manifest.trigram_buckets else WEIGHTS, folder, manifest.kind)
    model.resume(folder / WEIGHTS, manifest)
    return model
