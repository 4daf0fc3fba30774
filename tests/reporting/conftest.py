import pytest

from hedgelens.reporting import pictures


@pytest.fixture
def chart_specifications(monkeypatch):
    """Collects the specification of each chart that a page embeds, instead of rendering it."""
    specifications = []

    def record_specification(specification, *_):
        specifications.append(specification)
        return "chart.svg"

    monkeypatch.setattr(pictures, "write_picture", record_specification)
    monkeypatch.setattr(pictures, "read_svg_width", lambda path: 1)
    return specifications
