"""Tiny encoders with a word-piece tokenizer, and their engines."""

import json
import string

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.engines import build_engine
from tests.support.families import write_family

TEXTS = ["a cab", "the quick brown fox", "to be or not to be, that is the question", "x"]
_TOKENS = [
    "[PAD]",
    "[CLS]",
    "[SEP]",
    "[UNK]",
    ",",
    *(p + c for p in ("", "##") for c in string.ascii_lowercase),
]


def write_encoder(folder, family="bert", kind="", labels=(), **overrides):
    """Each letter is a token."""
    names = {"id2label": dict(enumerate(labels)), "label2id": {n: i for i, n in enumerate(labels)}}
    options = {"intermediate_size": 48, "max_position_embeddings": 64} | (names if labels else {})
    model = write_family(folder, family, kind=kind, **options | overrides)
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(_TOKENS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "sep_token": "[SEP]"}
    config["model_input_names"] = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return model


def build_encoder(folder, target, build=(), **options):
    build = {"base_model": "encoder_bert", "max_num_tokens": 16384, "max_batch_size": 256} | dict(build)
    return build_engine(folder, target=target, build=build, settings={"backend": "auto"}, **options)
