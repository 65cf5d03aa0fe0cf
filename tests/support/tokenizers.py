"""Small tokenizers of each kind that real models have, which know the tags of any one chat template."""

import functools
import re

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from tests.support.models import real_template

KINDS = ["bytes", "metaspace", "legacy"]  # The last two are SentencePiece, as transformers 5 and 4 write it.
_TEXT = "Be brief. What is there?\n\nLet me see. A boat. Hello user assistant system, the model thinks:  so\n"
_TAG = re.compile(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]")  # noqa: RUF001 (DeepSeek's bars)
_FROM_PARTS = ["<|user|>", "<|assistant|>", "<|system|>"]


@functools.cache
def _trained(kind):
    if kind == "bytes":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="\ufffd"))
        if kind == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
        alphabet = [*map(chr, range(33, 127)), *"\n\té▁\ufffd"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(re.findall(r"\W*\w+|\n+", _TEXT), trainer)
    return tokenizer.to_str()


def tokenizer_for(name, kind="bytes"):
    source, backend = real_template(name), tokenizers.Tokenizer.from_str(_trained(kind))
    tags = sorted({"<s>", "</s>", *_FROM_PARTS, *_TAG.findall(source)})
    backend.add_tokens([tokenizers.AddedToken(tag, special="|" in tag, normalized=False) for tag in tags])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
