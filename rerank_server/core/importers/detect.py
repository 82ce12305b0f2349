"""Recognises another library's model file by its content."""

import io
import json
import re
from pathlib import Path

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.importers.lightgbm import read_lightgbm
from rerank_server.core.importers.ltr_plugin import read_json_model
from rerank_server.core.importers.ranklib import read_ranklib
from rerank_server.core.trees.model import TreeModel

MAX_BYTES = 2**29

_AS_JSON = "Load it in XGBoost and call save_model('model.json')"
_REFUSED = {
    rb"\{[LlIiU]": f"it is XGBoost's binary UBJSON. {_AS_JSON}",
    rb"booster\[0\]:|0:\[": f"it is XGBoost's text dump. {_AS_JSON}",
    rb"\x80[\x02-\x05]": "it is a pickle, which could run code. Save the model with its own save_model()",
    rb"CBM1": "it is a CatBoost model, which is not supported",
    rb"\x1f\x8b|PK\x03\x04": "it is compressed. Unpack it first",
    rb"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull`",
}


def import_model(path: Path) -> TreeModel:
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise RerankError(f"it is larger than {MAX_BYTES // 2**20} MiB, the limit for a model file")
    for signature, problem in _REFUSED.items():
        if re.match(signature, content):
            raise RerankError(problem)
    # The readers trust a file's shape, so any shape that they did not expect ends up here.
    try:
        with np.errstate(all="ignore"):
            model = _read(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read())
        for name in model.feature_names:
            name.encode()  # JSON can hold a number here, or half of a surrogate pair
    except RerankError:
        raise
    except UnicodeDecodeError as error:
        raise RerankError("it is not UTF-8 text. Use the file as its library saved it") from error
    except RecursionError as error:
        raise RerankError(f"its JSON is nested too deeply. {_AS_JSON}") from error
    except (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise RerankError(f"it is damaged ({problem[:200]}). Copy or save it again") from error
    return model


def _read(text: str) -> TreeModel:
    if re.match(r"\s*tree[ \t]*\n", text):
        return read_lightgbm(text)
    if re.match(r"\s*(##|<ensemble|<!DOCTYPE)", text):
        return read_ranklib(text)
    if re.match(r"\s*[\[{]", text):
        return read_json_model(json.loads(text))
    raise RerankError("it is not a LightGBM text model, an XGBoost JSON model or dump, or a RankLib model")
