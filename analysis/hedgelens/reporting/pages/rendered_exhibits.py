"""A figure or a table as Markdown, with links to its data, its code and the explorer."""

from dataclasses import dataclass

import pandas as pd

from hedgelens.reporting.exhibits import Exhibit
from hedgelens.reporting.markdown import Markdown, escape_markdown
from hedgelens.reporting.pages.assets import embed_chart, format_source_links, link_data
from hedgelens.reporting.pages.tables import format_excerpt, tabulate
from hedgelens.reporting.results import Results


@dataclass(frozen=True)
class RenderedExhibit:
    """An exhibit whose files have been written.

    Attributes:
        exhibit: Its definition.
        title: The first sentence of its caption, as plain text.
        caption: The rest of its caption, as plain text.
        body: The Markdown of its image or table, and of its links.
        record_names: The records that it reads, sorted.
    """

    exhibit: Exhibit
    title: str
    caption: str
    body: str
    record_names: list[str]

    def format_with_caption(self) -> Markdown:
        """Return a labelled div with the body and the exhibit's own caption."""
        caption = f"**{escape_markdown(self.title)}** {escape_markdown(self.caption)}"
        return Markdown(f"\n::: {{#{self.exhibit.label}}}\n{self.body}{caption}\n:::\n\n")


def render_exhibit(results: Results, exhibit: Exhibit) -> RenderedExhibit:
    """Build `exhibit` from `results`, and write its image and data files."""
    paper_directory, label = results.paper_directory, exhibit.label
    title, caption = exhibit.format_caption(results)
    is_available = exhibit.is_available(results)
    with results.track_reads() as record_names:
        if not is_available:  # a written paper can still ask for it
            data, content = pd.DataFrame(), "These results have nothing to show here."
        elif exhibit.kind == "fig":
            data, chart = exhibit.build(results)
            content = embed_chart(paper_directory, exhibit.name, chart, f"{title} {caption}")
        else:
            data, table = tabulate(exhibit.build(results))
            content = format_excerpt(table)
    links = [link_data(paper_directory, label, data), f"[Code and keys](check.qmd#code-{label})"]
    if is_available and exhibit.explorer_view:
        links.append(f"[Explore](explorer.qmd#{exhibit.explorer_view(results)})")
    body = f"{content}\n\n{format_source_links(*links)}"
    return RenderedExhibit(exhibit, title, caption, body, sorted(record_names))
