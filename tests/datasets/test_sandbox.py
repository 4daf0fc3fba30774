import jinja2
import pytest

from hedgelens import read_prompts
from hedgelens.datasets import sandbox
from hedgelens.datasets.sandbox import BoundedTemplate, TemplateLimitError
from hedgelens.errors import InputError
from hedgelens.models.chat_templates import ChatTemplate

MESSAGES = [{"role": "user", "content": " Why?\n"}, {"role": "assistant", "content": "<b>é</b>"}]
SIZE_LIMIT, STEP_LIMIT = "characters in one value", "loop iterations and calls"
NESTED_LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def render_template(source):
    return BoundedTemplate(source, filters={}).render({"messages": MESSAGES, "text": "ab"})


def repeat_assignment(initial, expression):
    return (
        f"{{% set ns = namespace(x={initial}) %}}"
        f"{{% for i in range(99) %}}{{% set ns.x = {expression} %}}{{% endfor %}}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages[::-1] if m.role != 'x' %}{{ loop.index ~ '/' ~ loop.length }}"
        "{{ m.content | trim + '\n' }}{% else %}none{% endfor %}",
        "{% for key, value in messages[0] | dictsort %}{{ (key, value) }}{% endfor %}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join('|') }}",
        "{{ messages | map(attribute='role') | map('upper') | reverse | list }}{{ missing ~ 1 }}",
        "{{ messages | tojson(indent=2) }}{{ '-' * 3 }}{{ 2 ** 10 % 7 }}{{ 1.256 | round(2) }}",
        "{{ '%5s|%03d' % (text, 7) }}{{ '{:>{}}{x!r}'.format(text, 4, x=text) }}",
        "{{ '%(a)s' | format(a=1) }}{{ '{role}'.format_map(messages[0]) }}{{ 4 is even }}",
        "{{ text.center(6, '.') }}{{ 'a\nb' | indent(2, true) }}{{ text | replace('a', 'cc') }}",
        "{{ ','.join(range(3) | map('string')) }}{{ 'abc' | batch(2, '-') | list }}",
        "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(5) }}",
        "{% set x | upper %}a{{ text }}{% endset %}{% filter title %}{{ x }} b{% endfilter %}",
        "{% autoescape true %}<i>{{ messages[1].content ~ '<' | safe }}{% endautoescape %}",
        "{% set ns = namespace(x=[]) %}{% set ns.x = ns.x + [1] %}{{ ns.x }}{{ {'a': 1}.a }}",
    ],
)
def test_output_equals_plain_jinja(source):
    assert render_template(source) == jinja2.Template(source).render(messages=MESSAGES, text="ab")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NESTED_LOOPS, STEP_LIMIT),
        (NESTED_LOOPS.replace("b in range(99999)", "b in range(99999) if false"), STEP_LIMIT),
        ("{{ range(9999) | select('in', range(9)) | list }}" * 3, STEP_LIMIT),
        ("{% macro f(n) %}{{ f(n-1) ~ f(n-1) if n }}{% endmacro %}{{ f(40) }}", STEP_LIMIT),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested calls"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "nested calls"),
        ("{{ 9 ** (9 ** 9) }}", "bits in one integer"),
        ("{{ 5 | round(-(10 ** 9)) }}", "bits in one integer"),
        (repeat_assignment(3, "ns.x * ns.x"), "bits in one integer"),
        ("{{ 'a' * 10 ** 12 }}", SIZE_LIMIT),
        ("{{ 10 ** 5 * [text * 1000] }}", SIZE_LIMIT),
        ("{{ 'a' | center(999999999999) }}", SIZE_LIMIT),
        ("{% autoescape 'a' | center(999999999999) %}{% endautoescape %}", SIZE_LIMIT),
        ("{{ [text] | map('center', 10 ** 12) | list }}", SIZE_LIMIT),
        ("{{ text | indent(width=10 ** 12) }}", SIZE_LIMIT),
        ("{{ text.zfill(10 ** 12) }}", SIZE_LIMIT),
        ("{{ '\t'.expandtabs(10 ** 9) }}", SIZE_LIMIT),
        ("{{ '%999999999999s' % text }}", SIZE_LIMIT),
        ("{{ '%999999999999s' is odd }}", SIZE_LIMIT),
        ("{{ '%*s' | format(10 ** 12, text) }}", SIZE_LIMIT),
        ("{{ '{0:{1}{1}}'.format(text, 999999) }}", SIZE_LIMIT),
        ("{{ (text * 99999).replace('', text * 99999) }}", SIZE_LIMIT),
        ("{{ (text * 99999).translate({97: text * 99999}) }}", SIZE_LIMIT),
        ("{{ range(99999) | join(text * 99999) }}", SIZE_LIMIT),
        ("{{ text | batch(10 ** 12, 0) | list }}", SIZE_LIMIT),
        ("{{ text | slice(10 ** 12) | list }}", SIZE_LIMIT),
        ("{{ messages | tojson(indent=10 ** 12) }}", SIZE_LIMIT),
        (repeat_assignment("text", "ns.x ~ ns.x"), SIZE_LIMIT),
        (repeat_assignment("text", "ns.x + ns.x"), SIZE_LIMIT),
        (repeat_assignment("text * 99", "[ns.x, ns.x]"), SIZE_LIMIT),
        ("{% set x = text %}" + "{% set x %}{{ x }}{{ x }}{% endset %}" * 60, SIZE_LIMIT),
        ("{% for i in range(9999) %}" + "x" * 99_999 + "{% endfor %}", "in all its values"),
        ("{{ ([namespace(x=text * 999999)] * 99999) | join(attribute='x') }}", "in all its values"),
        ("{{ (text * 999999) | wordwrap(1) }}", "passed to wordwrap"),
        ("{{ (text * 999999).rfind(text * 99999) }}", "comparisons in rfind"),
        ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "nested too deeply"),
        ("x" * 200_001, "characters of source"),
    ],
    ids=lambda value: value[:50],
)
def test_template_over_limit_is_rejected(source, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 20_000)
    with pytest.raises(TemplateLimitError, match=message):
        render_template(source)


def test_cpu_timeout_stops_render(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", -1)
    with pytest.raises(TemplateLimitError, match="seconds of CPU time"):
        render_template("{{ text }}")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ question }}" + NESTED_LOOPS, "1,000,000 loop iterations"),
        ("{{ ('{x}' * 99999) | fill(x=question * 99999) }}", "5,000,000 characters"),
    ],
)
def test_prompt_template_error_names_row_and_limit(tmp_path, template, message):
    (tmp_path / "prompts.csv").write_text("question\nWhy?\n")
    with pytest.raises(InputError, match=f"row 2.*limit of {message}"):
        read_prompts(tmp_path / "prompts.csv", template=template)


def test_chat_template_is_bounded():
    with pytest.raises(InputError, match=r"chat template.*limit of 5,000,000 characters"):
        ChatTemplate("{{ messages[0].content * 10 ** 12 }}", {}).render(MESSAGES[:1], False)
