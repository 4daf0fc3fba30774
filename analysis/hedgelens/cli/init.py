from pathlib import Path

lazy from hedgelens.config.project import create_project


def init_project(directory: Path) -> None:
    """Start a paper project, with a small study and an example experiment to edit."""
    create_project(directory)
    print(
        f"Run `quarto render` in {directory}. Its study is paper/studies/main.toml, and its own "
        "experiments are in analysis/."
    )
