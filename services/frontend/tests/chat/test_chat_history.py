"""Every part of a chat reaches the model, whatever its template can show."""

import msgspec
import pytest

from tokenmill_frontend.api.openai.messages import Message, to_conversation
from tokenmill_frontend.chat.prompts import ChatPrompts
from tokenmill_frontend.chat.templates.budget import new_budget
from tokenmill_frontend.chat.templates.messages import TemplateInput
from tokenmill_frontend.chat.templates.template import ChatTemplate
from tokenmill_protocol.validation import InvalidRequest


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def only_if(condition, body="({{ m.role }}:{{ m.content }})"):
    return each("{% if " + condition + " %}" + body + "{% endif %}")


def refuse_if(condition):
    return only_if(condition, "{{ raise_exception('No.') }}")


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, content=None, **fields):
    made = [
        {"id": f"id{n}", "function": {"name": "f", "arguments": given}}
        for n, given in enumerate(arguments)
    ]
    return says("assistant", content, tool_calls=made, **fields)


def result(number):
    return says("tool", f"R{number}", tool_call_id=f"id{number}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ECHO = only_if("true")
CALL = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
WITH_CALLS = each("({{ m.role }}:{{ m.content }}" + CALL + ")")
THINKS = each("({{ m.role }}:{{ '<' + m.thinking + '>' if 'thinking' in m }}{{ m.content }})")
IN_PARTS = each(
    "({% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<' + p.thinking + '>' if p.type == 'thinking' else p.text + '|' }}{% endfor %}{% endif %})"
)
ALTERNATES = refuse_if("(m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system'") + ECHO
S, D, U, A, V = map(says, ["system", "developer", "user", "assistant", "user"], "SDUAV")
F = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": F}]


@pytest.fixture
def prompt(smol_tokenizer):
    def make(source, *messages, content_format="auto", **options):
        template = ChatTemplate({"default": source}, {}, content_format)
        listed = msgspec.convert(messages, list[Message])
        return ChatPrompts(smol_tokenizer, template, 8192).build(to_conversation(listed, **options))

    return make


@pytest.mark.parametrize("arguments", ['{"path": "no', "null", "[1]", '"a"', "7", "", None, [1], 7])
def test_arguments_that_are_no_object_are_shown_as_an_empty_one(prompt, arguments):
    text = prompt(WITH_CALLS, U, calls(arguments), result(0)).text
    assert text == "(user:U)(assistant:f{})(tool:R0)"


def test_arguments_keep_a_raw_line_break_but_not_half_of_a_surrogate_pair(prompt):
    assert prompt(WITH_CALLS, calls('{"a": "b\nc"}')).text == "(assistant:f{'a': 'b\\nc'})"
    assert prompt(WITH_CALLS, calls('{"a": "\\ud83d"}')).text == "(assistant:f{})"


def test_a_call_with_no_name_is_shown_too(prompt):
    call = says("assistant", None, tool_calls=[{"function": {"name": "", "arguments": {"x": 1}}}])
    assert '{"x": 1}' in prompt(ECHO, U, call).text


def test_null_content_beside_a_call_is_left_out_as_in_transformers_if_it_can_be(prompt):
    source = each("({{ m.content | default('nothing') }}" + CALL + ")")
    assert prompt(source, U, calls({})).text == "(U)(nothingf{})"
    assert prompt(source, U, calls({}, content="")).text == "(U)(f{})"
    assert prompt(each("({{ m.content + '.' }}" + CALL + ")"), U, calls({})).text == "(U.)(.f{})"


def test_a_refusal_and_a_function_call_are_kept(prompt):
    refusal = says("assistant", None, refusal="No")
    call = says("assistant", None, function_call={"name": "f", "arguments": '{"x": 1}'})
    assert prompt(WITH_CALLS, refusal, call).text == "(assistant:No)(assistant:f{'x': 1})"


FIRST_ONLY = {
    "drops it": only_if("loop.first or m.role in ('user', 'assistant')"),
    "refuses it": refuse_if("m.role in ('system', 'developer') and not loop.first") + ECHO,
}


@pytest.mark.parametrize("source", FIRST_ONLY.values(), ids=FIRST_ONLY)
@pytest.mark.parametrize("late", [S, D])
def test_an_instruction_that_cannot_come_second_or_late_is_given_another_way(prompt, source, late):
    text = late["content"]
    assert prompt(source, S, late, U).text == f"(system:S\n\n{text})(user:U)"
    assert (
        prompt(source, S, U, A, late, V).text
        == f"(system:S)(user:U)(assistant:A)(user:{text})(user:V)"
    )


def test_a_late_instruction_is_not_moved_to_the_top(prompt):
    source = only_if("m.role == 'system'", "{{ m.content }}") + only_if("m.role != 'system'")
    assert prompt(source, S, U, A, D, V).text == "S(user:U)(assistant:A)(user:D)(user:V)"


def test_a_late_instruction_does_not_cost_the_reasoning_before_it(prompt):
    thought = "{{ m.reasoning if messages[-1].role != 'user' }}"
    source = only_if("m.role != 'system' or loop.first", "(" + thought + CALL + "{{ m.content }})")
    before = [U, calls({}, reasoning="Hm"), result(0)]
    assert prompt(source, *before).text == "(U)(Hmf{})(R0)"
    assert prompt(source, *before, S).text == "(U)(Hmf{})(R0\n\nS)"
    assert prompt(source, *before, S, A).text == "(U)(Hmf{})(R0\n\nS)(A)"


def test_developer_is_a_role_only_where_the_template_treats_it_as_one(prompt):
    assert prompt("A developer wrote 'developer'." + ECHO, D, U).text.endswith("(system:D)(user:U)")
    knows = each("({{ 'DEV' if m.role == 'devel' + 'oper' else m.role }}:{{ m.content }})")
    assert prompt(knows, D, U, A, D).text == "(DEV:D)(user:U)(assistant:A)(DEV:D)"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([S, D, U], "(user:S\n\nD\n\nU)"),
        ([U, V], "(user:U\n\nV)"),
        ([U, A, S, V], "(user:U)(assistant:A)(user:S\n\nV)"),
        ([A, U], "(user:)(assistant:A)(user:U)"),
    ],
)
def test_turns_alternate_where_they_must(prompt, messages, expected):
    assert prompt(ALTERNATES, *messages).text == expected


def test_an_answer_gets_empty_reasoning_where_it_must_have_some(prompt):
    source = refuse_if("m.role == 'assistant' and 'reasoning' not in m") + THINKS
    assert prompt(source, U, A, V).text == "(user:U)(assistant:<>A)(user:V)"


def test_an_empty_answer_is_left_out_where_it_is_refused(prompt):
    source = refuse_if("not m.content") + ECHO
    assert prompt(source, U, says("assistant", None), V).text == "(user:U)(user:V)"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("thought", ["Hm", ""])
def test_reasoning_is_given_under_every_name(prompt, field, thought):
    answer = A | {field: thought}
    assert prompt(THINKS, U, answer).text == f"(user:U)(assistant:<{thought}>A)"
    assert prompt(IN_PARTS, U, answer).text == ("(U)(<Hm>A|)" if thought else "(U)(A)")


@pytest.mark.parametrize("thinking", ["Hm", parts("H", "m")])
def test_a_thinking_part_is_that_turns_reasoning(prompt, thinking):
    answer = says("assistant", [{"type": "thinking", "thinking": thinking}, *parts("A")])
    assert prompt(THINKS, U, answer).text == "(user:U)(assistant:<Hm>A)"
    assert prompt(IN_PARTS, U, answer).text == "(U)(<Hm>A|)"
    assert prompt(THINKS, answer | {"role": "user"}).text == "(user:Hm\nA)"


def test_reasoning_is_no_part_for_a_template_that_prints_those_it_does_not_know(prompt):
    source = IN_PARTS.replace("'<' + p.thinking + '>'", "p | tojson")
    assert prompt(source, U, A | {"reasoning": "Hm"}, V).text == "(U)(A)(V)"


def test_parts_are_a_list_only_for_a_template_that_goes_through_them(prompt):
    message = says("user", parts("a", "b"))
    assert prompt(IN_PARTS, message).text == "(a|b|)"
    assert prompt(IN_PARTS, message, content_format="string").text == "(a\nb)"
    assert prompt(IN_PARTS, U, content_format="openai").text == "(U|)"
    assert prompt(ECHO, message).text == "(user:a\nb)"
    assert prompt(each("{{ m.content | tojson }}"), message).text == '"a\\nb"'
    assert prompt(each("{% for p in m.content %}{{ p.text }}|{% endfor %}"), U).text == "U|"


def test_a_tool_is_shown_as_it_was_sent_but_for_an_empty_schema(prompt):
    tool = {"function": {"strict": True, "name": "f", "description": None}, "type": "function"}
    assert prompt("{{ tools | tojson }}" + ECHO, U, tools=[tool]).text == (
        '[{"function": {"strict": true, "name": "f", "description": null, '
        '"parameters": {"type": "object", "properties": {}}}, "type": "function"}](user:U)'
    )


def test_a_template_gets_the_descriptions_and_the_list_that_it_takes_for_granted(prompt):
    source = (
        "{% for t in tools %}{{ t.function.name + t.function.description + "
        "t.function.parameters.properties.x.description }}{% endfor %}" + ECHO
    )
    assert prompt(source, U, tools=TOOLS).text == "f(user:U)"
    assert prompt(source, U).text == "(user:U)"


def test_tools_that_the_template_ignores_are_described_in_the_system_turn(prompt):
    made = prompt(ECHO, S, U, calls({"x": 1}, {}, content="So"), result(0), result(1), tools=TOOLS)
    system, turns = made.text.split(")(user:U)")
    assert made.described_tools
    assert system.startswith("(system:S\n\n")
    assert msgspec.json.format(msgspec.json.encode(TOOLS[0]), indent=0).decode() in system
    assert turns == (
        '(assistant:So\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>)'
        "(user:<tool_response>\nR0\n</tool_response>\n<tool_response>\nR1\n</tool_response>)"
    )
    assert made.text.startswith(prompt(ECHO, S, U, tools=TOOLS).text)
    assert not prompt("{{ tools }}" + ECHO, U, tools=TOOLS).described_tools


def test_tools_are_described_where_a_word_in_the_system_message_turns_them_off(prompt):
    source = "{{ tools if '/override' not in messages[0].content }}" + ECHO
    assert prompt(source, says("system", "S /override"), U, tools=TOOLS).described_tools
    assert not prompt(source, says("system", "S /other"), U, tools=TOOLS).described_tools


def test_documents_that_the_template_ignores_go_in_the_system_turn(prompt):
    documents = {"documents": [{"text": "Mills"}]}
    assert prompt(ECHO, U, chat_template_kwargs=documents).text == (
        '(system:<documents>\n{"text": "Mills"}\n</documents>)(user:U)'
    )
    assert "Mills" in prompt(ECHO, U, chat_template_kwargs={"documents": ["Mills"]}).text
    shows = "{{ documents[0].text }}" + ECHO
    assert prompt(shows, U, chat_template_kwargs=documents).text == "Mills(user:U)"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            WITH_CALLS.replace("m.tool_calls", "m.get('tool_calls', [])[:1]"),
            "(user:U)(assistant:f{'x': 0})(tool:R0)(assistant:f{'x': 1})(tool:R1)",
        ),
        (
            WITH_CALLS.replace("c.function.arguments", "'' + c.function.arguments"),
            '(user:U)(assistant:f{"x": 0}f{"x": 1})(tool:R1)(tool:R0)',
        ),
        (
            each("({{ m.tool_call_id }}{{ m.content }}{{ m.tool_calls | join(' ', 'id') }})"),
            "(U)(functions.f:0 functions.f:1)(functions.f:1R1)(functions.f:0R0)",
        ),
        (
            only_if("m.role == 'tool'", "{{ m.name + '.' }}") + WITH_CALLS,
            "f.f.(user:U)(assistant:f{'x': 0}f{'x': 1})(tool:R1)(tool:R0)",
        ),
        (
            refuse_if("m.role == 'tool' and m.tool_call_id | length != 9") + WITH_CALLS,
            "(user:U)(assistant:f{'x': 0}f{'x': 1})(tool:R1)(tool:R0)",
        ),
    ],
    ids=["one at a time", "arguments as text", "only ids", "named results", "ids of nine"],
)
def test_calls_take_the_form_that_the_template_can_show(prompt, source, expected):
    assert prompt(source, U, calls({"x": 0}, {"x": 1}), result(1), result(0)).text == expected


def test_words_and_reasoning_share_the_one_place_before_a_call(prompt):
    source = refuse_if("m.content and m.thinking") + each(
        "({{ m.content or m.thinking }}" + CALL + ")"
    )
    assert prompt(source, U, calls({}, content="So", reasoning="Hm")).text == "(U)(Hm\n\nSof{})"


def test_a_user_who_may_not_follow_a_result_is_heard_after_it(prompt):
    source = refuse_if("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    text = prompt(source + WITH_CALLS, U, calls({}), result(0), V).text
    assert text == "(user:U)(assistant:f{})(tool:R0\n\nV)"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (only_if("m.role == 'user'"), r"leaves out messages\[1\], of the role 'critic'"),
        (refuse_if("m.role != 'user'") + ECHO, r"No\. .*messages\[1\] has the role 'critic'"),
        ("{{ messages[-1].content }}", r"leaves out messages\[0\], of the role 'user'"),
    ],
)
def test_a_message_that_cannot_be_shown_is_named(prompt, source, words):
    with pytest.raises(InvalidRequest, match=words):
        prompt(source, U, says("critic", "U"), V)


@pytest.mark.parametrize("field", [{"tools": TOOLS}, {"audio": {"id": "1"}}])
def test_a_field_of_a_message_that_would_be_lost_is_refused(prompt, field):
    with pytest.raises(InvalidRequest, match=f"cannot have {next(iter(field))}"):
        prompt(ECHO, S | field, U)


def test_a_description_may_look_like_a_placeholder_of_the_outline(prompt):
    description = f"zqx{'1' * 5000}xqz"
    tools = [{"function": F | {"description": description}}]
    assert description in prompt("{{ tools }}" + ECHO, U, tools=tools).text


def test_a_long_chat_that_needs_rewrites_fits_the_budget_of_a_quadratic_template(prompt):
    quadratic = each("{% for other in messages %}{{ other.nothing }}{% endfor %}")
    source = quadratic + only_if("m.role != 'system' or loop.first")
    rounds = [U, calls({}), result(0), A] * 30
    text = prompt(source, S, D, *rounds, S, *rounds, V).text
    assert text.startswith("(system:S\n\nD)(user:U)")
    assert (text.count("R0"), text.count("(user:S)")) == (60, 1)


def test_a_message_that_is_like_its_neighbours_but_left_out_is_still_named(prompt):
    with pytest.raises(InvalidRequest, match=r"leaves out messages\[50\]"):
        prompt(only_if("loop.index0 != 50"), *[U, A] * 50)


def test_time_between_renderings_is_not_the_templates(monkeypatch):
    now = 0.0
    monkeypatch.setattr("time.thread_time", lambda: now)
    template, budget = ChatTemplate({"default": ECHO}, {}), new_budget([])
    for _ in range(2):
        assert template.render(TemplateInput([U] * 20), budget) == "(user:U)" * 20
        now += 60


def test_a_template_may_read_the_texts(prompt):
    assert prompt(refuse_if("m.content != 'U'") + ECHO, U).text == "(user:U)"


@pytest.mark.parametrize(
    ("last", "written"),
    [
        (says("assistant", "It is", reasoning="Hm"), "<Hm>It is"),
        (says("assistant", "", reasoning="Hm"), "<Hm>"),
        (says("assistant", None, reasoning="Hm"), "<Hm"),
        (says("assistant", [{"type": "thinking", "thinking": "Hm"}]), "<Hm"),
    ],
)
def test_a_message_is_continued_where_it_stopped(prompt, last, written):
    made = prompt(THINKS, U, last, continue_final_message=True)
    assert made.text == f"(user:U)(assistant:{written}"
    assert made.continued == f")(assistant:{written}"
