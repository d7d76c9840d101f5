"""Token ids equal transformers', and incremental text equals the tokenizer's own decoding."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tokenmill_config import ConfigError, FrontendConfig, ModelConfig
from tokenmill_frontend.api.openai.messages import Message, to_conversation
from tokenmill_frontend.chat.prompts import ChatPrompts
from tokenmill_frontend.chat.templates.template import load_chat_template
from tokenmill_frontend.text.detokenizer import Detokenizer
from tokenmill_frontend.text.prompts import Prompts
from tokenmill_frontend.text.tokenizer import load_tokenizer
from tokenmill_hub.model_files import locate_tokenizer
from tokenmill_protocol.validation import InvalidRequest

from ..sentencepiece_files import write_sentencepiece

FRAGMENTS = ["the", " cat", "  ", " ", "\n", "    12", "é", "🦜", "鸚", "'s", " .", "\x00"]
FRAGMENTS += ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<late>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


SENTENCEPIECE = {
    "metaspace": {"metaspace": True, "tokenizer_class": "PreTrainedTokenizerFast"},
    "prepend": {"metaspace": False, "tokenizer_class": "PreTrainedTokenizerFast"},
    "llama": {"metaspace": False, "tokenizer_class": "LlamaTokenizer", "legacy": False},
    "legacy": {"metaspace": False, "tokenizer_class": "LlamaTokenizerFast", "legacy": True},
    "unspaced": {"metaspace": True, "tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
}


@pytest.fixture(
    scope="module",
    params=[
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        *SENTENCEPIECE,
    ],
)
def pair(request, tmp_path_factory):
    if request.param in SENTENCEPIECE:
        folder = write_sentencepiece(tmp_path_factory.mktemp("t"), **SENTENCEPIECE[request.param])
    else:
        folder = locate_tokenizer(ModelConfig(model=request.param))
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(TEXTS, st.booleans())
def test_ids_equal_transformers(pair, text, special):
    ours, theirs = pair
    expected = theirs.encode(text, add_special_tokens=special)
    assert ours.encode(text, add_special_tokens=special) == expected
    assert ours.decode(expected) == theirs.decode(expected, clean_up_tokenization_spaces=False)


@given(TEXTS, st.booleans())
def test_text_made_token_by_token_equals_the_whole_decoded_at_once(pair, text, skip):
    ours, _ = pair
    prompt = ours.encode("the", add_special_tokens=False)
    tokens = ours.encode(text, add_special_tokens=False)
    detokenizer = Detokenizer(ours, hidden=ours.special_ids if skip else (), after=prompt)
    pieces = [detokenizer.feed(token) for token in tokens]
    assert "the" + "".join(pieces) == ours.backend.decode(prompt + tokens, skip_special_tokens=skip)


@given(st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=20))
def test_bytes_that_form_no_character_decode_as_the_tokenizer_does(smol_tokenizer, tokens):
    tokens = [*tokens, 81]
    pieces = map(Detokenizer(smol_tokenizer).feed, tokens)
    assert "".join(pieces) == smol_tokenizer.decode(tokens)


def test_a_character_that_the_prompt_began_is_finished(pair):
    ours, _ = pair
    *prompt, last = ours.encode("the 🦜", add_special_tokens=True)
    assert Detokenizer(ours, after=prompt).feed(last) == "🦜"


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_template_that_writes_bos_gives_exactly_one(tmp_path, add_special_tokens):
    template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer = load_tokenizer(
        write_sentencepiece(tmp_path, metaspace=True, chat_template=template)
    )
    chats = ChatPrompts(tokenizer, load_chat_template(tokenizer, FrontendConfig()), 100)
    chat = to_conversation([Message("user", "the cat")], add_special_tokens=add_special_tokens)
    for prompt in (chats.build(chat), Prompts(tokenizer, 100).from_text("a")):
        assert (prompt.tokens[0], prompt.tokens.count(1)) == (1, 1)


def test_a_lone_surrogate_is_an_invalid_request(smol_tokenizer):
    with pytest.raises(InvalidRequest, match="surrogate at character 1"):
        smol_tokenizer.encode("a\ud83d", add_special_tokens=False)


def test_vocab_json_and_merges_txt_are_enough(smol_tokenizer, smol_folder, tmp_path):
    smol_tokenizer.backend.model.save(str(tmp_path))
    shutil.copy(smol_folder / "tokenizer_config.json", tmp_path)
    built = load_tokenizer(tmp_path)
    text = "Hello 🦜  12<|im_end|>"
    ids = smol_tokenizer.encode(text, add_special_tokens=True)
    assert (built.encode(text, add_special_tokens=True), built.named_id("eos_token")) == (ids, 2)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(smol_folder, tmp_path, name):
    shutil.copy(smol_folder / "tokenizer.json", tmp_path)
    (tmp_path / name).write_text('{"cut')
    with pytest.raises(ConfigError, match=name):
        load_tokenizer(tmp_path)
