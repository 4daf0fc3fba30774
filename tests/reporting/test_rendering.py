"""User text, cells and links in a report that Quarto has rendered."""

import json
import re
import shutil

import pypdf

from tests.project import ROOT

USER_CELLS = """
```{python}
import altair as alt
import hedgelens
from hedgelens.stats.estimates import Estimate

results = hedgelens.results()
paper = hedgelens.Paper(results, "report.qmd")
```

@fig-mine has a mean of `{python} Estimate(0.7512, 0.7123, 0.7891)`, and its median has
`{python} Estimate(why="no *events*")`.

```{python}
#| label: fig-mine
#| fig-cap: Events by position.
alt.Chart(results.labels.hedges).mark_bar().encode(x="position:Q", y="count()")
```

::: {#tbl-shown}
```{python}
paper.show("tbl-events")
```

A shown table.
:::

```{python}
paper.numbers(globals())
```
"""
SHORTCODE = "{{< env PRIVATE >}}"
ENCODED_SHORTCODES = r"&#123;&#123;&lt; env PRIVATE &gt;}} \{\{\< env PRIVATE \>\}\}"


def test_user_text_cells_and_links_render_in_both_formats(project):
    model_name = f"m {SHORTCODE}.gguf"
    shutil.copy(project.directory / "model.gguf", project.directory / model_name)
    target_name = f'x {SHORTCODE} {ENCODED_SHORTCODES} "]`'
    project.edit("paper/studies/tiny.toml", "model.gguf", model_name)
    project.edit("paper/studies/tiny.toml", 'name = "hedge"', f"name = {json.dumps(target_name)}")
    project.edit("_quarto.yml", "website:\n", "website:\n  site-url: https://example.org/site\n")
    with (project.directory / "paper/report.qmd").open("a") as page:
        page.write("\nSee [the keys](check.qmd#keys).\n" + USER_CELLS)
    environment = {"PRIVATE": "leaked-value", "PYTHONPATH": str(ROOT / "analysis")}
    process = project.run_process("quarto", "render", "--profile", "lite", **environment)
    assert process.returncode == 0, process.stderr

    output_directory = project.directory / "_site/paper"
    pages = {path.name: path.read_text() for path in output_directory.glob("*.html")}
    assert [name for name, text in pages.items() if "leaked-value" in text] == []
    assert "env PRIVATE" in pages["index.html"].partition("</title>")[0]
    assert 'alt="How well a x {' in pages["index.html"]
    assert "must also be a peak along k" in pages["index.html"]

    pdf = pypdf.PdfReader(output_directory / "hedgelens.pdf")
    assert "leaked" not in str(pdf.metadata) + "".join(page.extract_text() for page in pdf.pages)
    annotations = [item.get_object() for page in pdf.pages for item in page.get("/Annots", [])]
    urls = [annotation["/A"].get("/URI") for annotation in annotations if "/A" in annotation]
    assert "https://example.org/site/paper/check.html#keys" in urls

    html_text = re.sub("<[^>]*>|&nbsp;", "", pages["index.html"])
    for text in (html_text, "".join(page.extract_text() for page in pdf.pages)):
        compact_text = "".join(text.split())
        [number] = re.findall(r"Figure(\d+):Eventsbyposition\.", compact_text)
        assert f"Figure{number}hasameanof0.75[0.71,0.79],anditsmedianhasno*events*." in compact_text
        assert re.search(r"Table\d+:Ashowntable\.", compact_text) and "|:--" not in compact_text
    assert 'numbers.csv">Every number in the text' in pages["index.html"]
    assert "0.75 [0.71," in (output_directory / "figures/numbers.csv").read_text()
