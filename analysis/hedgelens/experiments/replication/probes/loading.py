"""The finished results of the first corpus and of its untuned probes."""

import pandas as pd

from hedgelens.experiments.replication.probes.measures import CorpusStatistics
from hedgelens.experiments.replication.probes.stages import build_corpus_statistics
from hedgelens.pipeline.probe_stages import build_first_dataset, build_untuned_probe
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.probing.labels import Labels
from hedgelens.probing.tokens import get_response_texts
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Curve


def load_responses(results: Results) -> pd.DataFrame:
    """Return the first corpus's response table, with each response's text in `response`."""
    response_table = results.read(results.context.datasets.first_corpus)
    return response_table.assign(response=get_response_texts(response_table))


def load_labels(results: Results) -> Labels:
    """Return the events and folds of the whole first corpus."""
    return results.read(build_first_dataset(results.context).labels)


def load_corpus_statistics(results: Results) -> CorpusStatistics:
    """Return the first corpus's event and token counts."""
    return results.read(build_corpus_statistics(results.context))


def load_auc(results: Results) -> Curve:
    """Return the AUC by offset of the untuned probes on the main layer."""
    return results.read(build_untuned_probe(results.context).predictions.auc)


def load_diagonals(results: Results) -> DiagonalSummary:
    """Return the diagonals of the untuned probes on the main layer."""
    return results.read(build_untuned_probe(results.context).predictions.detect_diagonals())


def find_commonest_opening(results: Results) -> tuple[str, int]:
    """Return the commonest first three words of a response, and how many responses have them."""
    texts = load_responses(results)["response"]
    opening_counts = texts.str.split().str[:3].str.join(" ").str.rstrip(",.:").value_counts()
    return str(opening_counts.index[0]), int(opening_counts.iloc[0])


def count_truncated_responses(results: Results) -> int:
    """Return the number of first-corpus responses that stopped at `decoding.max_tokens`."""
    return int((~load_responses(results)["ended"]).sum())
