"""Figures and tables: their names, captions and data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import pandas as pd

from hedgelens.stats.estimates import Estimate
lazy from hedgelens.reporting.results import Results


class Figure(NamedTuple):
    """The values that a figure shows, with named columns, and an Altair chart of them."""

    data: pd.DataFrame
    chart: Any


type TableRows = Iterable[Mapping[str, Any]]  # by column title: text, numbers and estimates
type Caption = str | Callable[[Results], str]


@dataclass(frozen=True)
class Exhibit:
    """A figure or a table. Create one with `@figure` or `@table`.

    Attributes:
        kind: The prefix of its label.
        name: Its name on the command line, and the rest of its label.
        title: The first sentence of its caption. `{hedge}`, `{hedges}`, `{a_hedge}` and
            `{Hedges}` stand for the study's noun for an event.
        caption: The rest of its caption, with the same placeholders, or a function that gives it.
        build: Returns a `Figure` or `TableRows`.
        condition: Returns whether a study that enables the experiment has anything to show.
        explorer_view: Returns a related address in the explorer, without the "#".
    """

    kind: Literal["fig", "tbl"]
    name: str
    title: str
    caption: Caption
    build: Callable[[Results], Any]
    condition: Callable[[Results], bool] | None = None
    explorer_view: Callable[[Results], str] | None = None

    @property
    def label(self) -> str:
        """Its Quarto label, such as `fig-auc`."""
        return f"{self.kind}-{self.name}"

    def is_available(self, results: Results) -> bool:
        """Return whether `results` have anything for it to show."""
        return self.condition is None or self.condition(results)

    def format_caption(self, results: Results) -> tuple[str, str]:
        """Return the title and the rest of the caption, as plain text."""
        caption = self.caption if isinstance(self.caption, str) else self.caption(results)
        return results.target.fill_placeholders(self.title), results.target.fill_placeholders(
            caption
        )


def figure(
    name: str,
    title: str,
    caption: Caption = "",
    *,
    condition: Callable[[Results], bool] | None = None,
    explorer_view: Callable[[Results], str] | None = None,
) -> Callable[[Callable[[Results], Figure]], Exhibit]:
    """Return a decorator that makes a function a figure. `Exhibit` describes the arguments."""
    return lambda build: Exhibit("fig", name, title, caption, build, condition, explorer_view)


def table(
    name: str,
    title: str,
    caption: Caption = "",
    *,
    condition: Callable[[Results], bool] | None = None,
) -> Callable[[Callable[[Results], TableRows]], Exhibit]:
    """Return a decorator that makes a function a table. `Exhibit` describes the arguments."""
    return lambda build: Exhibit("tbl", name, title, caption, build, condition)


def stack_tables(tables: Mapping[str, pd.DataFrame], key_column: str = "series") -> pd.DataFrame:
    """Return `tables` concatenated, with each one's key in a first column `key_column`."""
    stacked = pd.concat(tables, names=[key_column, None])
    return stacked.reset_index(key_column).reset_index(drop=True)


def tabulate_estimates(estimates: Iterable[tuple[Mapping[str, Any], Estimate]]) -> pd.DataFrame:
    """Return a row per `(columns, estimate)` pair: those columns, `value`, `low` and `high`."""
    rows = [{**columns, **asdict(estimate)} for columns, estimate in estimates]
    return pd.DataFrame(rows).drop(columns="why")
