"""Groups of prompts, which share a fold and are resampled together."""

import pandas as pd


def resolve_groups(group_names: pd.Series, ids: pd.Series, texts: pd.Series | None) -> pd.Series:
    """Return the group of each row. The arguments have the same index.

    `group_names` that differ only in case or white space are one group, and a row with an empty
    name gets a group of its own. Identical prompts get identical responses, so groups that
    contain identical nonempty `texts` are merged.
    """
    folded_names = group_names.map(lambda name: " ".join(name.casefold().split()))
    first_spellings = dict(zip(folded_names[::-1], group_names[::-1], strict=True))
    used_names = {*first_spellings}

    def make_unique_name(name: str) -> str:
        while name.casefold() in used_names:
            name += " (alone)"
        used_names.add(name.casefold())
        return name

    names = [
        first_spellings[name] if name else make_unique_name(id)
        for name, id in zip(folded_names, ids, strict=True)
    ]
    groups = pd.Series(names, group_names.index)
    if texts is None:
        return groups
    return _merge_groups(groups, texts.mask(texts == "", "\0" + ids))


def _merge_groups(groups: pd.Series, texts: pd.Series) -> pd.Series:
    """Give groups that are connected by identical `texts` the smallest of their names."""
    while True:
        merged_groups = groups.groupby(texts).transform("min").groupby(groups).transform("min")
        if merged_groups.equals(groups):
            return groups
        groups = merged_groups
