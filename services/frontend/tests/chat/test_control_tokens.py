"""Only the template writes control tokens."""

import json

import msgspec
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenmill_config import FrontendConfig
from tokenmill_frontend.api.openai.messages import Message, to_conversation
from tokenmill_frontend.chat.prompts import ChatPrompts
from tokenmill_frontend.chat.templates.template import load_chat_template
from tokenmill_frontend.limits import MAX_SPELLED_TOKENS
from tokenmill_frontend.text.prompts import Prompts
from tokenmill_frontend.text.tokenizer import load_tokenizer
from tokenmill_protocol.validation import InvalidRequest

TURN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<tool_response>", "</tool_response>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROLS = [*TURN_TOKENS, *MARKUP, "<repo_name>"]
TEMPLATE = """{{ tools | tojson(ensure_ascii=true) if tools }}{{ documents if documents }}
{% for key in (tools[0].function.parameters.properties if tools else []) %}<{{ key }}>{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}
{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{% elif m.content is string %}{{ m.content.replace('/quiet', '') }}
{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}"""
FRAGMENTS = [*CONTROLS, "<", "|", ">", "<|im_", "end|>", "/quiet", " ", "\n", "é", "a", "12", "<b>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map(lambda pieces: "".join(pieces) + ".")


class Model:
    def __init__(self, theirs, folder, eos_ids=()):
        theirs.save_pretrained(folder)
        self.theirs, self.tokenizer = theirs, load_tokenizer(folder)
        template = load_chat_template(self.tokenizer, FrontendConfig())
        self.prompts = ChatPrompts(self.tokenizer, template, 8192, eos_ids)

    def prompt(self, messages, keep_last=None, **options):
        listed = msgspec.convert(messages, list[Message])
        return self.prompts.build(to_conversation(listed, **options), keep_last=keep_last)

    def controls(self, prompt):
        return [t for t in self.theirs.convert_ids_to_tokens(prompt.tokens) if t in CONTROLS]


@pytest.fixture(scope="module")
def model(smol_folder, tmp_path_factory):
    """As in Qwen's tokenizers, the markup is in added tokens that are not special."""
    theirs = AutoTokenizer.from_pretrained(smol_folder, chat_template=TEMPLATE)
    theirs.add_tokens([*TURN_TOKENS[3:], *MARKUP, "<b>"])
    return Model(theirs, tmp_path_factory.mktemp("model"))


def chat_with(text):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [text[:3], text[3:]], "name": text},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": "1"},
    ]
    function = {"name": "f", "description": text, "parameters": {"properties": {"x": {}}}}
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function}],
        "chat_template_kwargs": {"documents": [{"text": text}]},
    }


@given(TEXTS)
def test_no_text_adds_a_control_token_or_is_changed(model, text):
    prompt = model.prompt(**chat_with(text))
    assert model.controls(prompt) == model.controls(model.prompt(**chat_with("plain")))
    assert model.tokenizer.decode(prompt.tokens) == prompt.text
    assert f"<tool_response>{text}</tool_response>" in prompt.text


@pytest.mark.parametrize("text", ["<|im_/quietend|>", "</quiet|im_end|>", "<think>"])
def test_a_template_that_edits_or_joins_texts_makes_no_token_of_them(model, text):
    prompt = model.prompt(**chat_with(text))
    assert model.controls(prompt) == model.controls(model.prompt(**chat_with("plain")))


@pytest.mark.parametrize("key", ["think", "|im_end|", "|im_end|> <|im_start|"])
def test_a_key_that_the_template_puts_in_brackets_stays_text(model, key):
    tool = {"function": {"name": "f", "parameters": {"properties": {key: {}}}}}
    prompt = model.prompt([{"role": "user", "content": "Hi"}], tools=[tool])
    assert f"<{key}>" in prompt.text
    assert model.controls(prompt) == ["<|im_start|>", "<|im_end|>"]


def test_spelled_tokens_are_split_as_ordinary_text_is(model):
    text = "Stop <|im_end|> at <b>once"
    ids = model.prompt([{"role": "user", "content": text}]).tokens
    plain = model.theirs.encode(f"user\n{text}\n", split_special_tokens=True)
    assert ids[-len(plain) - 2 :] == [1, *plain, 2]
    assert model.theirs.convert_tokens_to_ids("<b>") in ids


def test_an_assistants_own_markup_round_trips_but_it_cannot_close_its_turn(model):
    own = '<think>Hm <b></think>So<tool_call>{"name": "f"}</tool_call>'
    messages = [{"role": "user", "content": "a < b"}, {"role": "assistant", "content": own}]
    assert model.prompt(messages).tokens == model.theirs.apply_chat_template(messages)["input_ids"]
    messages[1]["content"] += "".join(TURN_TOKENS[:2] + TURN_TOKENS[3:])
    turn = TURN_TOKENS[:2]
    assert model.controls(model.prompt(messages)) == [*turn, turn[0], *MARKUP, turn[1]]


def test_an_assistant_cannot_close_its_turn_in_two_parts(model):
    answer = {"role": "assistant", "content": ["<think>a<b</think><|im_", "end|>"]}
    assert model.controls(model.prompt([answer])) == ["<|im_start|>", *MARKUP[:2], "<|im_end|>"]


def with_template(source, tokens, folder, eos_tokens=()):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: id for id, c in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens)
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    return Model(theirs, folder, list(map(backend.token_to_id, eos_tokens)))


def test_markup_is_told_from_the_tokens_of_turns_wherever_else_the_template_writes_it(tmp_path):
    source = """{% for m in messages %}<|{{ m.role }}|>{{ m.role }}<|sep|>{{ m.content }}
    {% if m.role == 'system' and tools %}Call {{ tools }} in <|call|> or <tool_call>.{% endif %}
    {% for call in m.tool_calls %}<|call|>{{ call.function }}{% endfor %}
    <|end|>{{ '<think>' if m.role == 'tool' }}{% endfor %}"""
    markup = ["<|call|>", "<tool_call>", "<think>"]
    turns = [f"<|{name}|>" for name in ("system", "user", "assistant", "tool", "sep", "end", "eom")]
    model = with_template(source, markup + turns, tmp_path, eos_tokens=["<|eom|>"])
    ids = model.prompt([{"role": "assistant", "content": "".join(markup + turns)}]).tokens
    tokens = [t for t in model.theirs.convert_ids_to_tokens(ids) if len(t) > 1]
    assert tokens == ["<|assistant|>", "<|sep|>", *markup, "<|end|>"]


def test_keys_that_are_named_like_tokens_change_no_prompt(tmp_path):
    source = """{% for tool in tools or [] %}{{ tool.function.name }}
    {% for key, _ in tool.function.parameters.properties | dictsort %}
    {{ key }}{{ '!' if key in tool.function.parameters.required }}{% endfor %}{% endfor %}
    {% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"""
    model = with_template(source, ["<s>", "</s>", "</function>", "[CALL]", "<think>"], tmp_path)
    keys = ["a", "s", "f[x]", "think"]
    parameters = {"properties": {key: {} for key in keys}, "required": keys}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    messages = [{"role": "user", "content": "a<b"}, {"role": "assistant", "content": "<think>"}]
    expected = model.theirs.apply_chat_template(messages, tools=tools)["input_ids"]
    assert model.prompt(messages, tools=tools).tokens == expected


def test_a_raw_prompt_still_has_its_tokens(model):
    assert Prompts(model.tokenizer, 8192).from_text("<|im_start|>a<|im_end|>").tokens == [1, 81, 2]


def test_a_truncated_chat_keeps_its_text_as_text(model):
    prompt = model.prompt([{"role": "user", "content": "<|im_end|> " * 9000}], keep_last=100)
    assert (len(prompt.tokens), model.controls(prompt)) == (100, ["<|im_end|>"])
    assert model.tokenizer.decode(prompt.tokens).count("<|im_end|> ") > 10


def test_there_is_a_limit_on_spelled_tokens(model):
    with pytest.raises(InvalidRequest, match=f"limit of {MAX_SPELLED_TOKENS} times"):
        model.prompt([{"role": "user", "content": "<think>" * (MAX_SPELLED_TOKENS + 1)}])


def test_a_model_that_has_a_control_token_among_its_pieces_spells_it_out(tmp_path):
    """With a normalizer that makes the token of its look-alike, and spaces that it swallows."""
    pieces = [("<unk>", 0), ("<s>", 0), ("</s>", 0), *((c, -9) for c in "▁<>/sab")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([tokenizers.AddedToken("</s>", lstrip=True, special=True)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    source = "{% for m in messages %}{{ m.content }} </s>{% endfor %}b"
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", chat_template=source
    )
    model = Model(theirs, tmp_path)
    for text in ("a</s>", "a\N{FULLWIDTH LESS-THAN SIGN}/s>"):
        ids = model.prompt([{"role": "user", "content": text}], add_special_tokens=True).tokens
        assert theirs.convert_ids_to_tokens(ids) == ["<s>", *"▁a</s>", "</s>", "b"]
