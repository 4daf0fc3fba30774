"""The detector's rules as the report and the explorer state them."""

from hedgelens.config.study_schema import Detector


def describe_cell_rules(detector: Detector) -> str:
    """Return the sentences that complete the definition of a diagonal after its threshold."""
    if detector.peaks_only:
        text = (
            "Each of those probabilities must also be a peak along k: at least as high as the "
            "same anchor gives to the positions just before and after the target."
        )
    else:
        text = "Those probabilities need not be peaks along k."
    if detector.max_gaps:
        text += f" The run may skip single anchors that fail this, at most {detector.max_gaps}."
    return text
