"""The examples of docs/interventions.md run, and give what the page shows."""

from pathlib import Path

from hedgelens.backend.exactness import has_exact_kernels
from tests.test_docs import REVISION_ARGUMENT, read_examples

PAGE = "docs/interventions.md"
FIGURES = ["patching.svg", "probe-heatmap.svg", "rollout-heatmap.svg"]


def run_examples():
    """Run the page's code in the working directory, and return its variables."""
    code, variables = "".join(read_examples(PAGE, "python")), {}
    exec(code.replace("layers=", f"{REVISION_ARGUMENT}, layers="), variables)
    return variables


def test_examples_give_the_stated_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = run_examples()
    responses = variables["steered"].prompts.set_index("id")["response"]
    assert responses["1.0"].count(" and") > 3 * responses["unedited"].count(" and")
    favouring_source = variables["patched"].cells.query("logit_difference > 0")
    layers = favouring_source.groupby("position")["layer"].agg(list).tolist()
    assert layers == [list(range(23)), list(range(23, 30))]
    assert variables["heatmap"].cells["probability"].max() > 0.3
    assert sorted(path.name for path in Path().glob("*.svg")) == FIGURES
    if has_exact_kernels():
        printed_text = capsys.readouterr().out
        for expected_text in read_examples(PAGE, "text"):
            assert expected_text in printed_text
