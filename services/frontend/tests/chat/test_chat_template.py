"""Rendering against transformers', and where templates are found."""

import datetime
import json

import jinja2
import msgspec
import pytest
from transformers import AutoTokenizer

from tokenmill_config import ConfigError, FrontendConfig
from tokenmill_frontend.api.openai.messages import Message, to_conversation
from tokenmill_frontend.chat.prompts import ChatPrompts
from tokenmill_frontend.chat.templates.messages import TemplateInput
from tokenmill_frontend.chat.templates.template import ChatTemplate, load_chat_template
from tokenmill_frontend.limits import MAX_MESSAGES, MAX_TOOLS
from tokenmill_frontend.text.tokenizer import load_tokenizer
from tokenmill_protocol.validation import InvalidRequest

from ..sentencepiece_files import write_sentencepiece

ZOO = {"name": "zoo", "description": "<é> & 'co'", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": ZOO}]
CALL = {"id": "1", "type": "function", "function": {"name": "zoo", "arguments": {"z": 1, "a": 2}}}
CHAT = [
    {"role": "user", "content": " Hi 🦜  12\n"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "tool_call_id": "1"},
    {"role": "assistant", "content": "It is "},
]
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATES = {
    "tools": """{{ bos_token }}{{ tools | tojson }}{{ tools | tojson(indent=2) }}
        {% for m in messages %}
            {% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
            {{ m.reasoning_content }}{{ m.tool_call_id }}{{ 'tool_calls' in m }}{{ m.content }}|
        {% endfor %}{{ documents is none }}{{ mood }}\n""",
    "loop controls": """{{ tools }}{% set seen = namespace(count=0) %}{% for m in messages %}
        {{ m.tool_calls }}{% if m.role == 'tool' %}{{ m.content }}{% continue %}{% endif %}
        {% if seen.count > 8 %}{% break %}{% endif %}
        {% set seen.count = seen.count + 1 %}{{ m.content | trim }}{{ eos_token }}{% endfor %}""",
    "generation tags": """{{ tools }}{% for m in messages %}{{ m.tool_calls }}
        {%- generation %}{{ loop.index }}{{ m.content }}{% endgeneration -%}
        {% endfor %}{% if add_generation_prompt %}>{% endif %}""",
}


@pytest.fixture(scope="module")
def theirs(smol_folder):
    return AutoTokenizer.from_pretrained(smol_folder)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("new_turn", "continuing"), [(True, False), (False, False), (False, True)])
def test_ids_equal_transformers(smol_tokenizer, theirs, name, new_turn, continuing):
    config = FrontendConfig(chat_template=TEMPLATES[name], default_chat_template_kwargs={"mood": 1})
    prompts = ChatPrompts(smol_tokenizer, load_chat_template(smol_tokenizer, config), 8192)
    shared = {
        "tools": TOOLS,
        "add_generation_prompt": new_turn,
        "continue_final_message": continuing,
    }
    # Clients send arguments as JSON text, and transformers takes them decoded.
    messages = msgspec.convert(CHAT, list[Message])
    messages[1].tool_calls[0].function.arguments = json.dumps(CALL["function"]["arguments"])
    prompt = prompts.build(to_conversation(messages, chat_template_kwargs={"mood": 2}, **shared))
    expected = theirs.apply_chat_template(CHAT, chat_template=TEMPLATES[name], mood=2, **shared)
    assert prompt.text == theirs.decode(expected["input_ids"])
    assert prompt.tokens == expected["input_ids"]


@pytest.mark.parametrize(("new_turn", "continuing"), [(True, False), (False, False), (False, True)])
def test_the_models_own_template_gives_transformers_ids(
    smol_tokenizer, theirs, new_turn, continuing
):
    prompts = ChatPrompts(
        smol_tokenizer, load_chat_template(smol_tokenizer, FrontendConfig()), 8192
    )
    chat = [CHAT[0], CHAT[-1]]
    shared = {"add_generation_prompt": new_turn, "continue_final_message": continuing}
    prompt = prompts.build(to_conversation(msgspec.convert(chat, list[Message]), **shared))
    assert prompt.tokens == theirs.apply_chat_template(chat, **shared)["input_ids"]


def render(source, messages=HELLO, **options):
    return ChatTemplate({"default": source}, {}).render(TemplateInput(messages, **options))


def test_a_template_can_read_the_date():
    before = datetime.date.today().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.date.today().year


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{{ messages[0]['clear']() }}", "unsafe"),
        ("{{ messages[0].get.__self__.clear() }}", "unsafe"),
        ("{{ namespace(_a=[1])._a.b }}", "unsafe"),
        ("{% for m in messages %}{{ loop._iterator.b }}{% endfor %}", "unsafe"),
        ("{{ '{0.__class__.__mro__}'.format(messages) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_refuses_the_request(source, words):
    with pytest.raises(InvalidRequest, match=words):
        render(source)


MANY = "{% for a in range(99999) %}"
RUNAWAYS = {
    "empty loops": MANY * 2 + "{% endfor %}" * 2,
    "loops over constants": "{% for a in 'abcdefghij' %}" * 12 + "{% endfor %}" * 12,
    "a filter's loop": MANY + "{% set b = ([a] * 999) | select | list %}{% endfor %}",
    "a recursive loop": "{% for a in [0] recursive %}{{ a or loop([1] * 999999) }}{% endfor %}",
    "macros": "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(60) }}",
    "JSON": "{% for a in range(9999) %}{% set b = (messages * 999) | tojson %}{% endfor %}",
}
SQUARE = "{% for a in messages %}{% for b in messages %}{{ b.role[0] }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_gets_few_steps_from_a_small_request(name):
    with pytest.raises(InvalidRequest, match=r"limit of 500\d{3} steps"):
        render(RUNAWAYS[name])


def doubled(start, twice):
    return (
        f"{{% set n = namespace(v={start}) %}}{{% for a in range(60) %}}"
        f"{{% set n.v = {twice} %}}{{% endfor %}}{{{{ n.v }}}}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ 10000000000 * ['a'] }}",
        "{{ [['a' * 99999] * 999] * 999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '%*s' | format(9999999999, 'a') }}",
        "{{ '{:9999999999}'.format('a') }}",
        "{{ 'a'.ljust(9999999999) }}",
        "{{ 'a'['zfill'](9999999999) }}",
        "{{ 'a' | center(9999999999) }}",
        "{{ ('\\n' * 99999) | indent(99999, blank=true) }}",
        "{{ ('a' * 99999).replace('a', 'b' * 99999) }}",
        "{{ range(99999) | join('b' * 99999) }}",
        "{{ ('b' * 99999).join(range(99999) | map('string')) }}",
        "{{ [1] | batch(9999999999, 0) | list }}",
        "{{ [1] | tojson(indent=9999999999) }}",
        "{{ strftime_now('%999999999Y') }}",
        "{% set s = 'a' * 9999999 %}" + MANY + "{{ s }}{% endfor %}",
        doubled("'a'", "n.v + n.v"),
        doubled("'a'", "n.v ~ n.v"),
        doubled("['a']", "n.v + n.v"),
        doubled("'a'", "[n.v, n.v]"),
        doubled("'\"'", "n.v | tojson"),
        doubled("'a'", "dict(a=n.v, b=n.v)"),
        doubled("3", "n.v * n.v"),
    ],
)
def test_a_template_cannot_make_a_huge_value(source):
    with pytest.raises(InvalidRequest, match="over the limit of"):
        render(source)


def test_a_template_cannot_search_a_long_value_for_ever():
    with pytest.raises(InvalidRequest, match="takes too long"):
        render("{% set s = 'a' * 999999 %}" + MANY + "{{ 'ab' in s }}{% endfor %}")


def test_guards_change_no_result():
    source = (
        "{% set a, b = 1, 'x' %}{{ [a, b] * 2 }}{{ (a, b) }}{{ {b: a} }}"
        "{{ 2 ** 3 % 5 }}{{ -2 * 1.5 }}"
        "{{ '%5s%d' % (b, a) }}{{ '{}{k}'.format(a, k=b) }}"
        "{{ b.center(5, '.') }}{{ 'a\\nb' | indent }}"
        "{{ [a, b] | map('string') | join(b) }}{{ b.join(b * 3) }}{{ b | replace(b, 'yy') ~ a }}"
        "{% filter upper %}{{ b + b }}{% endfilter %}{% set c | trim %} c {% endset %}{{ c }}"
        "{% for k, v in {b: a}.items() %}{{ k }}{{ v }}{% endfor %}{{ 1.26 | round(1) }}"
    )
    assert render(source) == jinja2.Template(source).render()


@pytest.mark.slow
def test_the_budget_grows_with_the_request_up_to_a_limit():
    template = ChatTemplate({"default": SQUARE}, {})
    long = [{"role": "user", "content": "Hello " * 60}]
    with pytest.raises(InvalidRequest, match="for a request of this size"):
        template.render(TemplateInput(HELLO * 500))
    assert template.render(TemplateInput(long * 500)) == "u" * 500**2
    with pytest.raises(InvalidRequest, match=r"limit of 3000000 steps\. Send fewer"):
        template.render(TemplateInput(long * 1001))


@pytest.mark.parametrize("name", ["tools", "loop controls", "generation tags"])
def test_the_most_messages_that_a_request_may_have_are_rendered(name):
    assert render(TEMPLATES[name], CHAT * (MAX_MESSAGES // len(CHAT)), tools=TOOLS * MAX_TOOLS)


def test_counting_changes_nothing_that_a_loop_sees():
    source = (
        "{% for m in messages if m.role %}{{ loop.length }}{{ loop.last }}{% endfor %}"
        "{% for k, v in messages[0].items() %}{{ loop.revindex }}{{ loop.nextitem }}{% endfor %}"
        "{% for x in missing %}{% else %}none{% endfor %}{{ tools | map('upper') | join }}"
        "{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
        "{% set n = namespace(a=1) %}{{ n.a }}{{ n.b is defined }}{{ messages[0].b is defined }}"
    )
    assert render(source) == jinja2.Template(source).render(messages=HELLO, tools=None)


def test_user_text_is_not_evaluated_and_variables_cannot_replace_the_messages():
    messages = [{"role": "user", "content": "{{ 6 * 7 }}"}]
    assert (
        render("{{ messages[0].content }}", messages, variables={"messages": []}) == "{{ 6 * 7 }}"
    )


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        render("nothing", continued="content")


def test_the_flag_goes_over_the_file_and_the_file_over_the_config(tmp_path, monkeypatch):
    write_sentencepiece(tmp_path, metaspace=True)

    def rendered(declared, tools=None, **flags):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": declared}))
        template = load_chat_template(load_tokenizer(tmp_path), FrontendConfig(**flags))
        return template.render(TemplateInput(HELLO, tools))

    with pytest.raises(InvalidRequest, match="--chat-template"):
        rendered(None)
    named = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]
    assert (rendered(named), rendered(named, TOOLS)) == ("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered(named) == "file"
    (tmp_path / "mine").write_bytes("mi\r\nne".encode("utf-16"))
    assert rendered(named, chat_template=str(tmp_path / "mine")) == "mi\nne"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert rendered(named, chat_template="~/mine") == "mi\nne"
    with pytest.raises(ConfigError, match="not a file"):
        rendered(named, chat_template="missing.jinja")
