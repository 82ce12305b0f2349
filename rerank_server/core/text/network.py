"""Runs an exported graph with ONNX Runtime, for as many texts as a deadline allows."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from rerank_server.core.errors import RerankError
from rerank_server.core.text.tokens import Input, Tokenizer, Tokens, padded

GPU = "CUDAExecutionProvider"
GPU_BATCH = 16
# Texts are sorted by length within a chunk, and the deadline is checked between chunks.
_BATCHES_PER_CHUNK = 4
# A text may take this much longer than its token count suggests.
_CAUTION = 1.5


def has_gpu() -> bool:
    return GPU in onnxruntime.get_available_providers()


class Network:
    """Safe to share between threads. Each call uses only the thread that makes it.

    On a CPU each text runs alone. Nothing is padded, and int8 takes its scales from that text only, so
    its result is the same to the bit in any company.

    Args:
        exact_sums: Without VNNI, x86's fastest int8 product can overflow. This takes one that cannot, and
            is a fifth slower there.
    """

    def __init__(self, path: Path, pad_id: int, *, on_gpu: bool = False, exact_sums: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_mem_pattern = False  # it would keep a plan for every length of text
        options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
        try:
            self._session = onnxruntime.InferenceSession(
                path,
                options,
                providers=[*([(GPU, {"use_tf32": 0})] if on_gpu else []), "CPUExecutionProvider"],
                # The fused kernel takes six times as long as the two that it replaces.
                disabled_optimizers=["SkipLayerNormFusion"],
            )
        except Exception as error:  # its errors share no narrower base
            raise RerankError(f"{path}: cannot load the graph ({error}). Export the model again.") from error
        self.on_gpu = GPU in self._session.get_providers()
        self.batch_size = GPU_BATCH if self.on_gpu else 1
        self._pad_id, self._input_names = pad_id, [each.name for each in self._session.get_inputs()]
        self._best_seconds_per_token = math.inf

    def run(
        self, tokenizer: Tokenizer, inputs: Sequence[Input], deadline: float = math.inf, n_unpooled: int = 0
    ) -> list[np.ndarray]:
        """Return a vector for each input in turn, until the next one would end after the deadline.

        Args:
            n_unpooled: How many leading tokens are read, but left out of the pooling.
        """
        outputs: list[np.ndarray] = []
        started, n_done = time.monotonic(), 0
        chunk_size = self.batch_size * _BATCHES_PER_CHUNK if self.batch_size > 1 else 1
        pace = 0.0 if math.isinf(self._best_seconds_per_token) else self._best_seconds_per_token
        for first in range(0, len(inputs), chunk_size):
            chunk = tokenizer(inputs[first : first + chunk_size])
            n_tokens = sum(len(each.ids) for each in chunk)
            if time.monotonic() + _CAUTION * pace * n_tokens > deadline:
                break
            outputs += self._run_sorted(chunk, n_unpooled)
            n_done += n_tokens
            pace = (time.monotonic() - started) / max(n_done, 1)
            self._best_seconds_per_token = min(self._best_seconds_per_token, pace)
        return outputs

    def _run_sorted(self, chunk: list[Tokens], n_unpooled: int) -> list[np.ndarray]:
        order = sorted(range(len(chunk)), key=lambda at: len(chunk[at].ids))
        outputs: dict[int, np.ndarray] = {}
        for first in range(0, len(order), self.batch_size):
            rows = order[first : first + self.batch_size]
            arrays = padded([chunk[row] for row in rows], self._pad_id)
            if "pooling_mask" in self._input_names:
                arrays["pooling_mask"] = arrays["attention_mask"].copy()
                arrays["pooling_mask"][:, :n_unpooled] = 0
            (vectors,) = self._session.run(None, {name: arrays[name] for name in self._input_names})
            # Copies, since a cached view would hold on to the runtime's whole buffer.
            outputs.update(zip(rows, map(np.array, vectors), strict=True))
        return [outputs[row] for row in range(len(chunk))]
