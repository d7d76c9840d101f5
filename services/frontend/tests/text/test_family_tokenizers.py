"""Ids and text equal transformers', which depend on the model type as well as on the files."""

import base64
import functools
import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenmill_config import ConfigError
from tokenmill_frontend.text.detokenizer import Detokenizer
from tokenmill_frontend.text.tokenizer import load_tokenizer
from tokenmill_protocol.validation import InvalidRequest

from ..sentencepiece_files import write_sentencepiece

TEXTS = ["the cat", " the  cat\n", "<s>the</s> cat<s> the", "e\u0301 🦜 1234's", "<eos> the<eos>"]


def write_json(path, **content):
    path.write_text(json.dumps(content))


def write_byte_level(folder, **settings):
    """It has a token for `1234`, which GPT-2's way of splitting reaches and its own does not."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>"],
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    digits = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", **settings)
    return folder


def like_gpt2(folder):
    write_byte_level(folder, tokenizer_class="GPT2Tokenizer", eos_token="</s>")


def like_llama(folder):
    write_sentencepiece(folder, metaspace=False, tokenizer_class="LlamaTokenizer", legacy=False)


def trained(kind, **options):
    def write(folder):
        blank = getattr(transformers, kind)(**options)
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] if kind == "GemmaTokenizer" else []
        learned = json.loads(blank.train_new_from_iterator(TEXTS, 300).backend_tokenizer.to_str())
        pieces = dict.fromkeys([*learned["model"]["vocab"], *alphabet])
        vocab = {piece: id for id, piece in enumerate(pieces)}
        merges = list(map(tuple, learned["model"]["merges"]))
        type(blank)(vocab, merges, **options).save_pretrained(folder)

    return write


def assert_equal(ours, theirs):
    assert ours.named_tokens == theirs.special_tokens_map
    for text in TEXTS:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == ids, text
        whole = theirs.decode(ids, clean_up_tokenization_spaces=False)
        assert ours.decode(ids) == whole
        # An answer goes on from a prompt, and only a text's first token is decoded apart.
        prompt = theirs.encode("the", add_special_tokens=False)
        before, after = (
            theirs.decode(part, clean_up_tokenization_spaces=False)
            for part in (prompt, prompt + ids)
        )
        assert before + "".join(map(Detokenizer(ours).feed, ids)) == after, text


def load_both(folder):
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert_equal(ours, theirs)
    return ours, theirs


@functools.cache
def default_config(model_type):
    """With all of its keys, of which tokenmill shows transformers only a few."""
    try:
        return AutoConfig.for_model(model_type).to_json_string(use_diff=False)
    except Exception:  # A few types have no defaults.
        return json.dumps({"model_type": model_type})


@pytest.mark.slow
@pytest.mark.parametrize("write", [like_gpt2, like_llama, write_byte_level])
def test_every_causal_model_type_has_transformers_ids_or_is_refused(tmp_path, write):
    write(tmp_path)
    equal, failures = [], {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        (tmp_path / "config.json").write_text(default_config(model_type))
        try:
            theirs = AutoTokenizer.from_pretrained(tmp_path)
            theirs.encode(TEXTS[3])
        except Exception:  # The type's class needs files of another kind.
            theirs = None
        try:
            if theirs is not None and theirs.is_fast and "Whisper" not in type(theirs).__name__:
                assert_equal(load_tokenizer(tmp_path), theirs)
                equal.append(model_type)
            else:
                with pytest.raises(ConfigError):
                    load_tokenizer(tmp_path)
        except (AssertionError, ConfigError, pytest.fail.Exception) as failure:
            failures[model_type] = str(failure)[:300]
    assert failures == {}
    assert len(equal) > 0.75 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


GEMMA, QWEN = trained("GemmaTokenizer", add_bos_token=True), trained("Qwen2Tokenizer")
WRITERS = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "phi3"], like_llama),
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], GEMMA),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], QWEN),
}


@pytest.mark.parametrize("family", WRITERS)
def test_a_native_family_has_transformers_ids_and_text(tmp_path, family):
    WRITERS[family](tmp_path)
    write_json(tmp_path / "config.json", model_type=family)
    ours, theirs = load_both(tmp_path)
    for ids in map(theirs.encode, TEXTS):
        assert "".join(map(Detokenizer(ours).feed, ids)) == theirs.decode(ids)


@pytest.mark.parametrize(
    ("model_type", "write"),
    [
        *((name, like_gpt2) for name in ("granite", "granitemoe", "olmo2", "olmo3")),
        *((name, like_llama) for name in ("ernie4_5", "ernie4_5_moe", "nemotron")),
    ],
)
def test_these_types_split_as_their_file_says_and_not_as_its_class(tmp_path, model_type, write):
    def ids(tokenizer):
        return [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]

    write(tmp_path)
    by_class = ids(load_tokenizer(tmp_path))
    write_json(tmp_path / "config.json", model_type=model_type)
    assert ids(load_both(tmp_path)[0]) != by_class


def test_a_hub_model_gets_the_class_that_transformers_knows_by_its_name(tmp_path):
    like_gpt2(tmp_path)
    write_json(tmp_path / "config.json", model_type="gpt2")
    by_name = load_tokenizer(tmp_path, hub_name="allenai/dolma2-tokenizer")
    other = load_tokenizer(tmp_path, hub_name="someone/else")
    assert_equal(by_name, transformers.TokenizersBackend.from_pretrained(tmp_path))
    assert_equal(other, transformers.GPT2Tokenizer.from_pretrained(tmp_path))


def test_the_settings_change_the_flags_of_a_token_that_the_file_has(tmp_path):
    declared = {1: {"content": "</s>", "rstrip": True, "special": True, "normalized": False}}
    ours, _ = load_both(write_byte_level(tmp_path, added_tokens_decoder=declared))
    spaced, bare = (ours.encode(f"</s>{gap}cat", add_special_tokens=False) for gap in (" \n", ""))
    assert spaced == bare


def test_a_class_default_is_a_named_token(tmp_path):
    ours, _ = load_both(write_byte_level(tmp_path, tokenizer_class="GPT2Tokenizer"))
    assert ours.named_tokens["eos_token"] == "<|endoftext|>"
    assert ours.encode("<|endoftext|>", add_special_tokens=False) == [ours.named_id("eos_token")]


def test_split_special_tokens_is_followed(tmp_path):
    ours, _ = load_both(write_byte_level(tmp_path, split_special_tokens=True))
    assert len(ours.encode("<s>", add_special_tokens=False)) > 1


def test_code_llama_refuses_only_the_text_that_its_class_would_rearrange(tmp_path):
    write_sentencepiece(tmp_path, metaspace=False, tokenizer_class="CodeLlamaTokenizer")
    ours, _ = load_both(tmp_path)
    with pytest.raises(InvalidRequest, match=r"<FILL_ME>.*<PRE>"):
        ours.encode("the <FILL_ME> cat", add_special_tokens=True)


@pytest.mark.parametrize("first", ["a", "a ", "#version"])
def test_any_merge_survives_the_cache(tmp_path, first):
    merges = [(first[:end], first[end]) for end in range(1, len(first))] + [(first, "b")]
    pieces = dict.fromkeys([*first, "b", *map("".join, merges)])
    model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    ids = load_tokenizer(tmp_path).encode(first + "b", add_special_tokens=False)
    assert ids == [len(pieces) - 1]


def test_a_space_that_ends_a_token_reaches_the_text(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a</w>": 0, "b": 1}, []))
    backend.decoder = decoders.BPEDecoder()
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    assert "".join(map(Detokenizer(ours).feed, [1, 0, 1])) == ours.decode([1, 0, 1]) == "ba b"


def write_sentencepiece_model(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2] * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=270,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write_json(folder / "tokenizer_config.json", **settings)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_a_sentencepiece_model_is_enough(tmp_path, model_type):
    write_sentencepiece_model(tmp_path, tokenizer_class="LlamaTokenizer")
    write_json(tmp_path / "config.json", model_type=model_type)
    ours, _ = load_both(tmp_path)
    assert ours.decode(ours.encode("the 🦜", add_special_tokens=False)) == "the 🦜"


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_a_tiktoken_file_is_enough(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    lines = (b"%b %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (tmp_path / name).write_bytes(b"".join(lines))
    write_json(tmp_path / "config.json", model_type="llama")
    assert load_both(tmp_path)[0].encode("the", add_special_tokens=False) == [257]


def test_a_class_without_a_backend_is_refused_by_name(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer")
    with pytest.raises(ConfigError, match="ByT5Tokenizer has no `tokenizers` backend"):
        load_tokenizer(tmp_path)


def test_a_class_that_encodes_in_python_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.GPT2Tokenizer, "_encode_plus", lambda *_, **__: [1])
    write_byte_level(tmp_path, tokenizer_class="GPT2Tokenizer")
    with pytest.raises(ConfigError, match=r"GPT2Tokenizer has its own _encode_plus\(\)"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_a_class_that_finds_none_of_its_files_is_refused(tmp_path, kind):
    (tmp_path / "other.tiktoken").write_text("IQ== 0\n")
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    with pytest.raises(ConfigError, match=f"{kind} finds no vocabulary"):
        load_tokenizer(tmp_path)


def test_chat_template_json_is_the_last_resort(tmp_path):
    assert load_tokenizer(write_byte_level(tmp_path)).chat_templates == {}
    write_json(tmp_path / "chat_template.json", chat_template="legacy")
    assert load_tokenizer(tmp_path).chat_templates == {"default": "legacy"}
    write_byte_level(tmp_path, chat_template=[{"name": "default", "template": "settings"}])
    assert load_tokenizer(tmp_path).chat_templates == {"default": "settings"}
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert load_tokenizer(tmp_path).chat_templates == {"default": "file", "tool_use": "tools"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_have_a_bom_and_crlf(tmp_path, encoding):
    like_gpt2(tmp_path)
    write_json(tmp_path / "config.json", model_type="granite")
    (tmp_path / "chat_template.jinja").write_text("é\nb")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    ours = load_tokenizer(tmp_path)
    assert_equal(ours, theirs)
    assert ours.chat_templates == {"default": "é\nb"}
