"""Writes a tiny tokenizer of SentencePiece's kind."""

import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors


def write_sentencepiece(folder, *, metaspace, **config):
    """Llama 2's kind: a mark for spaces, byte fallback, and a BOS that is added."""
    merges = [
        ("t", "h"),
        ("th", "e"),
        ("▁", "the"),
        ("▁", "c"),
        ("a", "t"),
        ("▁c", "at"),
        ("▁", "▁"),
    ]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁thecaé", *map("".join, merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    late = {"added_tokens_decoder": {len(vocab): {"content": "<late>", "special": True}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | late | config))
    return folder
