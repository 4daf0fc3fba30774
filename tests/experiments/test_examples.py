"""The choice of the example diagonals."""

from urllib.parse import parse_qsl

from hedgelens.experiments.replication.examples import plot_hit


def test_hit_figure_outlines_longest_exact_hit_and_links_to_it(finished_project):
    results = finished_project.load_results("lite")
    hits = results.detected.diagonals.query("category == 'hit' and exact")
    address = dict(parse_qsl(plot_hit.explorer_view(results)))
    cells = plot_hit.build(results).data
    outlined = cells[cells["on_diagonal"]]
    assert len(outlined) == hits["length"].max() > 0
    assert (outlined["anchor"] + outlined["offset"]).nunique() == 1
    first_cell = outlined.iloc[0]
    assert address == {
        "response": first_cell["id"],
        "probe": "direct",
        "kind": "hit",
        "anchor": str(first_cell["anchor"]),
        "offset": str(first_cell["offset"]),
    }


def test_hit_figure_is_unavailable_without_diagonals(project):
    project.edit("paper/studies/tiny.toml", "min_length = 1", "min_length = 6")
    project.load_pipeline("lite").run()
    assert not plot_hit.is_available(project.load_results("lite"))
