"""Omitting the parts of a study that its model, responses or events cannot support."""

from collections.abc import Mapping
from typing import Any

from hedgelens.config.sections import Capability, Requires
from hedgelens.config.study_schema import (
    StudyConfig,
    find_marked_fields,
    find_table,
    split_section,
)


def omit_unsupported_parts(
    config: StudyConfig, missing_capabilities: Mapping[Capability, str]
) -> tuple[StudyConfig, dict[str, str]]:
    """Return `config` without the parts that need a missing capability, and why each was omitted.

    Args:
        config: The study as its file gives it.
        missing_capabilities: The reason why the study lacks each of these.

    Returns:
        The reduced study, and a reason for each omitted key, by its dotted path.
    """
    if not missing_capabilities:
        return config, {}
    requirements = [
        (split_section(settings_class.section), Requires(capability))
        for settings_class in config.settings_classes
        for capability in settings_class.required_capabilities
    ]
    requirements += find_marked_fields(type(config), Requires)

    values: dict[str, Any] = config.model_dump()
    omitted_parts = {}
    for path, requirement in sorted(requirements, key=lambda entry: len(entry[0])):
        table = find_table(values, path[:-1])
        if requirement.capability in missing_capabilities and table.get(path[-1]):
            table[path[-1]] = requirement.disabled_value
            omitted_parts[".".join(path)] = missing_capabilities[requirement.capability]
    return type(config).model_validate(values), omitted_parts
