"""User-supplied prompts, prompt templates and teacher-forced responses."""

import json

import pandas as pd
import pytest

import hedgelens
from hedgelens import HedgelensError, read_prompts
from hedgelens.backend.requests import Request
from tests.backend.helpers import compute_min_cosine, decode_in_order


@pytest.fixture
def capture(tiny_gguf_path, tmp_path):
    return lambda *args, **options: hedgelens.capture(
        tiny_gguf_path, *args, cache=tmp_path / "cache", **options
    )


def test_forced_response_and_prompt_activations_match_a_replay(capture, model, decode_counts):
    texts = ["It might é <|im_end|>", "", "b"]
    forced_run = capture(["Why?", "How?", "Why?"], [1], responses=texts)
    assert forced_run.prompts["response"].tolist() == texts and decode_counts["generated"] == 0
    prompt_tokens = forced_run.prompts["prompt_tokens"][0]
    prompt_length, is_first_response = len(prompt_tokens), forced_run.tokens["id"] == "1"
    sequence = [*prompt_tokens, *forced_run.tokens["token"][is_first_response]]
    [replay] = decode_in_order(model, [Request("", sequence[:1], [*sequence[1:], 0])], [1])
    expected_rows = replay.activations[1]

    response_rows = forced_run.activations(1)[is_first_response]
    assert compute_min_cosine(response_rows, expected_rows[prompt_length - 1 : -1]) > 0.9999
    prompt_rows = forced_run.prompt_activations(1)
    assert len(prompt_rows) == forced_run.prompts["prompt_tokens"].map(len).sum()
    assert compute_min_cosine(prompt_rows[:prompt_length], expected_rows[:prompt_length]) > 0.9999


def test_responses_are_matched_by_id(capture):
    assert capture({"b": "Why?"}, [1], responses={"b": "b"}).tokens["piece"].tolist() == [b"b"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "Response": "So."},
        {
            "messages": [
                {"role": "user", "content": "Why?"},
                {"role": "assistant", "content": "So."},
            ]
        },
    ],
)
def test_response_column_is_used_on_request_and_logged_otherwise(capture, tmp_path, capsys, record):
    (tmp_path / "p.json").write_text(json.dumps([record]))
    prompts = read_prompts(tmp_path / "p.json")
    assert capture(prompts, [0], 2).prompts["response"][0] != "So."
    assert "come with a response, which is not used" in capsys.readouterr().err
    assert capture(prompts, [0], responses="response").prompts["response"][0] == "So."


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        (["one"], "1 responses for 2 prompts"),
        (["one", None], "response to prompt 2 is missing"),
        ({"1": "one"}, "response to prompt 2 is missing"),
        ("answer", "no column 'answer'"),
        (7, "give a column's name"),
        (["one", "x" * 3000], "Prompt 2 is too long"),
    ],
)
def test_invalid_responses_are_rejected(capture, responses, message):
    with pytest.raises(HedgelensError, match=message):
        capture(["Why?", "How?"], [0], responses=responses)


def test_template_fills_forecastbench_dates(tmp_path):
    question = {"id": "q", "question": "Up by {resolution_date}, from {forecast_due_date}? {x}"}
    question_set = {
        "forecast_due_date": "2025-01-05",
        "questions": [question | {"resolution_dates": ["2025-02-01"]}],
    }
    (tmp_path / "bench.json").write_text(json.dumps(question_set))
    template = "{{ question | fill(resolution_date=resolution_dates[0]) }}"
    prompts = read_prompts(tmp_path / "bench.json", template=template)
    assert prompts["prompt"].tolist() == ["Up by 2025-02-01, from 2025-01-05? {x}"]
    assert prompts["resolution_dates"].tolist() == [["2025-02-01"]]


def test_template_joins_alpaca_fields(tmp_path):
    records = [
        {"Instruction": "Say {{ 7*7 }}.", "input": "{% raw %}", "output": "No."},
        {"instruction": "Go.", "output": "Ok."},
    ]
    (tmp_path / "alpaca.json").write_text(json.dumps(records))
    prompts = read_prompts(
        tmp_path / "alpaca.json", template="{{ [instruction, input] | select | join('\n\n') }}"
    )
    assert prompts["prompt"].tolist() == ["Say {{ 7*7 }}.\n\n{% raw %}", "Go."]
    assert prompts["output"].tolist() == ["No.", "Ok."]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ question }} {{ dat }}", "field dat is unknown. There are: question, date"),
        ("{{ qestion }}", "qestion"),
        ("{{ question.__class__.__mro__ }}", "unsafe"),
        ("{{ question", "not valid Jinja"),
        ("{question}", "names no field"),
    ],
)
def test_invalid_template_is_rejected(tmp_path, template, message):
    (tmp_path / "p.csv").write_text("question,date\nWhy?,2025\n")
    with pytest.raises(HedgelensError, match=message):
        read_prompts(tmp_path / "p.csv", template=template)


@pytest.mark.parametrize("event_setting", ["pattern = '\\d+%'", "spans = 'spans.csv'"])
def test_study_combines_a_template_forced_responses_and_custom_events(
    project, run_command, event_setting
):
    texts = [f"{'a' * (n + 1)} {n}% of {chr(97 + n)}" for n in range(9)]
    studies_directory = project.directory / "paper/studies"
    pd.DataFrame({"topic": range(9), "completion": texts}).to_csv(
        studies_directory / "p.csv", index=False
    )
    (studies_directory / "spans.csv").write_text(
        "ID;Start;End\n" + "".join(f"{n + 1};{n + 2};{n + 4}\n" for n in range(9))
    )
    corpus_toml = "prompts = 'p.csv'\ntemplate = 'On {{ topic }}?'\nresponses = 'completion'\n"
    corpus_toml += f"batches = []\n{event_setting}"
    (studies_directory / "mine.toml").write_text(f'extends = "lite"\n[corpus]\n{corpus_toml}')
    assert not run_command("run", "mine").error
    results = project.load_results("mine")
    assert results.answers["response"].tolist() == texts and results.answers["prompt"][3] == "On 3?"
    assert results.labels.hedges["word"].tolist() == [f"{n}%" for n in range(9)]
