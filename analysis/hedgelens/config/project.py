"""Finding a project and its studies, and creating a project."""

import difflib
import re
import shutil
from pathlib import Path

from hedgelens.errors import InputError
from hedgelens.locations import get_template_directory

_GITIGNORE_LINES = (
    "/.quarto/\n/_site/\n/cache/arrays/\n/paper/figures/\n*.quarto_ipynb*\n*_files/\n__pycache__/\n"
)
_EXAMPLE_EXPERIMENTS = "analysis/my_experiments.py"
_USER_CELL = """
```{python}
# Add headings, prose and cells of your own below. docs/site.md says what `results` has.
import hedgelens

results = hedgelens.results()
```

## An experiment of your own

This is computed by `count_response_tokens` in `analysis/my_experiments.py`. The longest response
has `{python} int(results["count_response_tokens"]["size"].max())` tokens.
"""


def find_project() -> Path:
    """Return the nearest directory with paper/studies, from the working directory upwards."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / "paper" / "studies").is_dir():
            return directory
    raise InputError(
        f"There is no paper/studies directory in {Path.cwd()} or above it. Run this inside a "
        "project, or create one with `hedgelens init DIR`."
    )


def list_studies(project: Path) -> dict[str, Path]:
    """Return the path of each study file in `project`, by name."""
    return {path.stem: path for path in sorted((project / "paper" / "studies").glob("*.toml"))}


def find_study(project: Path, name: str) -> Path:
    """Return the file for `name`: a study (and Quarto profile) in `project`, or a TOML path."""
    if name.endswith(".toml") and Path(name).exists():
        return Path(name)
    study_paths = list_studies(project)
    if path := study_paths.get(name.removesuffix(".toml")):
        return path
    ranked_names = difflib.get_close_matches(name, study_paths, n=len(study_paths) or 1, cutoff=0)
    raise InputError(f"Unknown study or profile {name!r}. There are: {', '.join(ranked_names)}.")


def create_project(directory: Path) -> None:
    """Copy the project template into `directory`, without overwriting any file.

    The `starter` study becomes `main`, and the paper's main study becomes `full`. The paper's
    prose describes only that study, so the report replaces it as the front page.
    """
    template, file_names = get_template_directory(), ("_quarto.yml", "_environment")
    new_names = (*file_names, "paper", _EXAMPLE_EXPERIMENTS)
    if existing_names := [name for name in new_names if (directory / name).exists()]:
        raise InputError(f"{directory} already has {existing_names[0]}. Nothing was changed.")
    ignore_outputs = shutil.ignore_patterns(
        "figures", "checks", "examples", "*_files", "*.quarto_ipynb*", ".*"
    )
    shutil.copytree(
        template / "paper",
        directory / "paper",
        ignore=ignore_outputs,
        copy_function=shutil.copyfile,
    )
    for name in file_names:
        shutil.copyfile(template / name, directory / name)
    (directory / "analysis").mkdir(exist_ok=True)
    example_path = directory / _EXAMPLE_EXPERIMENTS
    shutil.copyfile(template / "paper" / "examples" / example_path.name, example_path)
    with (directory / ".gitignore").open("a", encoding="utf-8") as file:
        file.write(f"\n{_GITIGNORE_LINES}")

    study_paths = list_studies(directory)
    for path in study_paths.values():
        _replace_in_file(path, r'^extends = "main"', 'extends = "full"')
    study_paths["main"].rename(study_paths["main"].with_stem("full"))
    study_paths["starter"].rename(study_paths["main"])
    front_page = (directory / "paper" / "report.qmd").replace(directory / "paper" / "index.qmd")
    _replace_in_file(front_page, r"\Z", _USER_CELL)
    _replace_in_file(directory / "_quarto.yml", r"^.*paper/report\.qmd.*\n", "")


def _replace_in_file(path: Path, pattern: str, replacement: str) -> None:
    text = re.sub(pattern, replacement, path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    path.write_text(text, encoding="utf-8")
