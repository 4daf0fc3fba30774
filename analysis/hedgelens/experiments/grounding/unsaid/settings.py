"""The keys of `[grounding]` that its experiments share."""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from hedgelens.config.sections import Capability, ExperimentSettings, SampleCount
from hedgelens.config.study_schema import Detector, StudyConfig, Threshold


class GroundingSettings(ExperimentSettings):
    """Which diagonals are compared with controls, and the smallest ratio that is not negligible."""

    section: ClassVar[str] = "grounding"
    required_sections: ClassVar[tuple[str, ...]] = ("controls", "followup")
    required_capabilities: ClassVar[tuple[Capability, ...]] = (
        Capability.ROLLOUTS,
        Capability.TARGET_PROBABILITY,
    )

    threshold: Threshold | None = None
    pairs: Annotated[PositiveInt, SampleCount()] = 60
    pairs_within: PositiveInt = 8
    smallest_ratio: float = Field(2.0, gt=1)


def get_grounding_threshold(config: StudyConfig) -> float:
    """Return `grounding.threshold`, or `diagonals.threshold` if it is not set."""
    return config.get_settings(GroundingSettings).threshold or config.diagonals.threshold


def build_grounding_detector(config: StudyConfig) -> Detector:
    """Return the study's detector at the grounding threshold."""
    return config.diagonals.model_copy(update={"threshold": get_grounding_threshold(config)})


def describe_grounding_threshold(config: StudyConfig) -> str:
    """Return the caption sentence that states the grounding threshold."""
    return f"The diagonals are those at threshold {get_grounding_threshold(config)}."
