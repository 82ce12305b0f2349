"""DSSM (Huang et al., 2013): hashed letter trigrams through layers of 300, 300 and 128."""

from pathlib import Path

import numpy as np
import torch

from rerank_server.core.errors import RerankError
from rerank_server.core.text.manifest import Manifest, Reading
from rerank_server.core.text.tokens import Tokenizer, Trigrams
from rerank_trainer.text.trainable import Trainable

N_BUCKETS, MAX_TRIGRAMS = 2**15, 1024
_ARRAYS = "dssm.npz"


class Dssm(Trainable):
    """The two towers share their weights, so that a word which training never saw still matches itself."""

    learning_rate = 1e-3
    tokens_per_batch = 16_384  # each batch costs a pass over the whole table's gradient

    def __init__(self) -> None:
        super().__init__(Reading(kind="bi-encoder", max_tokens=MAX_TRIGRAMS, trigram_buckets=N_BUCKETS))
        self.facts = {"base": "dssm"}
        self.trigrams = torch.nn.Embedding(N_BUCKETS, 300)
        self.hidden, self.last = torch.nn.Linear(300, 300), torch.nn.Linear(300, 128)
        generator = torch.Generator().manual_seed(0)
        torch.nn.init.normal_(self.trigrams.weight, std=0.1, generator=generator)
        for layer in (self.hidden, self.last):  # these keep angles, so training starts from trigram overlap
            torch.nn.init.orthogonal_(layer.weight, generator=generator)
            torch.nn.init.zeros_(layer.bias)

    def forward(
        self,
        input_ids: torch.Tensor,
        token_type_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        pooling_mask: torch.Tensor,
    ) -> torch.Tensor:
        mask = pooling_mask.unsqueeze(2).float()
        bag = (self.trigrams(input_ids) * mask).sum(1) / mask.sum(1).sqrt()
        return self.last(self.hidden(bag.tanh()).tanh()).tanh()

    def new_tokenizer(self) -> Tokenizer:
        return Trigrams(N_BUCKETS, self.reading.max_tokens)

    def save_weights(self, folder: Path) -> None:
        folder.mkdir()
        arrays = {name: values.numpy() for name, values in self.state_dict().items()}
        np.savez(folder / _ARRAYS, allow_pickle=False, **arrays)

    def resume(self, folder: Path, manifest: Manifest) -> None:
        super().resume(folder, manifest)
        try:
            with np.load(folder / _ARRAYS) as arrays:
                self.load_state_dict({name: torch.from_numpy(arrays[name]) for name in arrays})
        except Exception as error:  # zip, numpy and torch each have their own
            raise RerankError(f"{folder / _ARRAYS} is damaged ({error}). Copy the model again.") from error
