from hedgelens.cache.entries import Cache
from hedgelens.pipeline.verification import find_damaged_entries
from tests.project import ROOT


def test_committed_records_are_intact_and_under_40_megabytes():
    paths = [path for path in (ROOT / "cache/records").rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in paths) < 40e6
    cache = Cache(ROOT / "cache")
    namespaces = [name for name in cache.list_namespaces() if name.startswith("records/")]
    cache.list_namespaces = lambda: namespaces
    assert namespaces and list(find_damaged_entries(cache)) == []
