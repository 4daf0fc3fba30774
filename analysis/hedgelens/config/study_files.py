"""Reading a study from its file and from the files that it extends."""

import tomllib
from pathlib import Path
from typing import Any

from hedgelens.config.sections import ConditionReference, SampleCount, drop_false_values
from hedgelens.config.settings import validate_settings
from hedgelens.config.study_schema import EVENT_KEYS, StudyConfig, find_marked_fields, find_table
from hedgelens.datasets.textfiles import read_text
from hedgelens.errors import InputError

_PROMPTS_PER_TRIAL_SAMPLE = 4


def load_study_config(path: Path, schema: type[StudyConfig]) -> StudyConfig:
    """Return the study in the TOML file `path`, merged with those it extends and validated."""
    return validate_settings(schema, _read_with_inheritance(path, schema, ()), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the TOML file `path`."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def reduce_to_trial(config: StudyConfig, prompt_count: int) -> StudyConfig:
    """Return `config` with one batch, and with sample counts that suit `prompt_count` prompts."""
    max_count = max(prompt_count // _PROMPTS_PER_TRIAL_SAMPLE, 1)
    values = config.model_dump()
    values["corpus"]["batches"] = ()
    for (*table_path, key), _ in find_marked_fields(type(config), SampleCount):
        if table := find_table(values, tuple(table_path)):
            table[key] = min(table[key], max_count)
    return type(config).model_validate(values)


def _read_with_inheritance(
    path: Path, schema: type[StudyConfig], extending_paths: tuple[Path, ...]
) -> dict[str, Any]:
    """`extends` names a study in the same directory. A table set to false is omitted."""
    if path in extending_paths:
        raise InputError(f"{path} extends itself.")
    values = read_toml(path)
    own_sections = set(drop_false_values(values))
    if "extends" in values:
        parent_name = str(values.pop("extends")).removesuffix(".toml")
        parent_path = path.parent / f"{parent_name}.toml"
        inherited = _read_with_inheritance(parent_path, schema, (*extending_paths, path))
        _drop_replaced_event_key(inherited, values)
        _drop_broken_condition_references(inherited, values, schema)
        values = _merge_tables(inherited, values)
    values = drop_false_values(values)
    _drop_sections_without_requirements(values, own_sections, schema, path)
    return values


def _drop_replaced_event_key(inherited: dict[str, Any], overrides: dict[str, Any]) -> None:
    if find_table(overrides, ("corpus",)).keys() & EVENT_KEYS:
        for key in EVENT_KEYS:
            find_table(inherited, ("corpus",)).pop(key, None)


def _drop_broken_condition_references(
    inherited: dict[str, Any], overrides: dict[str, Any], schema: type[StudyConfig]
) -> None:
    """A reference names a model of the inherited family, so it is invalid for another model."""
    replaces_model = "name" in find_table(overrides, ("model",))
    drops_all = replaces_model or overrides.get("conditions") is False
    conditions = find_table(overrides, ("conditions",))
    removed_names = {name for name, condition in conditions.items() if condition is False}
    for (*table_path, key), _ in find_marked_fields(schema, ConditionReference):
        table = find_table(inherited, tuple(table_path))
        reference = table.get(key)
        if drops_all or str(reference) in removed_names:
            table.pop(key, None)
        elif isinstance(reference, list):
            table[key] = [name for name in reference if str(name) not in removed_names]


def _drop_sections_without_requirements(
    values: dict[str, Any], own_sections: set[str], schema: type[StudyConfig], path: Path
) -> None:
    """An inherited section is dropped. One that the file itself sets is an error."""
    for settings_class in schema.settings_classes:
        missing_sections = set(settings_class.required_sections) - values.keys()
        if not missing_sections:
            continue
        top_level_key = settings_class.section.partition(".")[0]
        for key in [top_level_key] if top_level_key else settings_class.model_fields:
            if key in own_sections:
                raise InputError(f"{path}: [{key}] needs [{min(missing_sections)}].")
            values.pop(key, None)


def _merge_tables(inherited: Any, override: Any) -> Any:
    """A table with a `name` is replaced whole, since another model's revision would be wrong."""
    if not (isinstance(inherited, dict) and isinstance(override, dict)) or "name" in override:
        return override
    merged = {key: _merge_tables(inherited.get(key), value) for key, value in override.items()}
    return inherited | merged
