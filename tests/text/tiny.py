"""Transformers of a few thousand random weights, saved as their libraries save real ones."""

import string

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

WIDTH = 32
_LETTERS = string.ascii_lowercase + string.digits
VOCABULARY = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *_LETTERS, *(f"##{each}" for each in _LETTERS)]


def bare(folder, architecture="bert", head=transformers.AutoModel, n_layers=2, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": n_layers, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if architecture == "distilbert" else "intermediate_size": WIDTH}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(VOCABULARY),
        max_position_embeddings=80,
        pad_token_id=1,
        initializer_range=0.2,
        **sizes | {"num_labels": 1} | settings,
    )
    head.from_config(config).save_pretrained(folder)
    vocabulary = {token: at for at, token in enumerate(VOCABULARY)}
    tokenizer = transformers.DistilBertTokenizer if architecture != "bert" else transformers.BertTokenizer
    tokenizer(vocab=vocabulary, model_max_length=64).save_pretrained(folder)
    return folder


def bi_encoder(folder, architecture="bert", pooling="mean", dense=False, include_prompt=True, **options):
    modules = [
        Transformer(str(bare(folder, architecture))),
        Pooling(WIDTH, pooling, include_prompt=include_prompt),
    ]
    modules += [Dense(WIDTH, 8), Normalize()] if dense else []
    model = SentenceTransformer(modules=modules, **options)
    model.save(str(folder), create_model_card=False)
    return model


def cross_encoder(folder, architecture="bert", **settings):
    return CrossEncoder(
        str(bare(folder, architecture, transformers.AutoModelForSequenceClassification, **settings))
    )
