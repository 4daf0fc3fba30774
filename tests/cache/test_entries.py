import pytest
from hypothesis import given
from hypothesis import strategies as st

from hedgelens.cache.entries import Cache
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.shards import split_into_shards
from hedgelens.errors import HedgelensError

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.text("a,", max_size=2),
    st.lists,
    max_leaves=4,
)
SETTINGS = st.dictionaries(st.text("ab", max_size=1), JSON_VALUES)


@given(SETTINGS, SETTINGS)
def test_settings_have_equal_hashes_exactly_when_equal(first, second):
    assert hash_json(first) == hash_json(dict(reversed(first.items())))
    are_equal = repr(sorted(first.items())) == repr(sorted(second.items()))
    assert (hash_json(first) == hash_json(second)) == are_equal


@given(st.integers(1, 400), st.integers(1, 130))
def test_remaining_items_split_into_the_remaining_shards(item_count, max_size):
    first_shard, *remaining_shards = split_into_shards(range(item_count), max_size)
    assert len(first_shard) <= max_size
    assert split_into_shards(range(len(first_shard), item_count), max_size) == remaining_shards


def test_altered_manifest_is_ignored_and_newer_format_is_refused(tmp_path):
    cache, key = Cache(tmp_path), "a" * 20
    with cache.acquire_compute_lock(""), cache.publish_entry("records/forks") as pending:
        pending.key, pending.manifest = key, {"rows": 1}
    manifest = cache.find_entry("records/forks", key).path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"rows": 1', '"rows": 2'))
    assert Cache(tmp_path).find_entry("records/forks", key) is None
    manifest.write_text('{"format": 3}')
    with pytest.raises(HedgelensError, match="Upgrade"):
        Cache(tmp_path).list_entries("records/forks")
