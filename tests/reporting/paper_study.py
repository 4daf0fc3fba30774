"""A study on the random model that has every setting which paper/index.qmd needs."""

_CUES = [[f"{index}a", f"{index}b"] for index in range(6)]
_PREFIXES = [[f"Q{index}?", f"Well then, {index}"] for index in range(6)]
_DESIGN = f"""
[choices.hedge]
cues = {_CUES}
lead_ins = {_PREFIXES}
[choices.instructed]
cues = {[cues[::-1] for cues in _CUES]}
[choices.direction]
word = "x"
against = "y"
cues = {_CUES}
lead_ins = {_PREFIXES}
[choices.number]
word = "v"
against = "w"
cues = {_CUES}
lead_ins = {_PREFIXES}
"""


def make_tiny_study_main(project):
    """Make the tiny study `main`, with the paper's patching choices and offsets, and run it."""
    directory = project.directory / "paper/studies"
    for path in directory.glob("*.toml"):
        path.write_text(path.read_text().replace('extends = "main"', 'extends = "full"'))
    (directory / "main.toml").rename(directory / "full.toml")
    (directory / "main.toml").write_text((directory / "tiny.toml").read_text())
    (project.directory / "paper/prompts/tiny.toml").write_text(_DESIGN)
    project.edit("paper/studies/main.toml", "{ sites = 5 }", "{ sites = 5, offsets = [2, 5] }")
    project.edit("paper/studies/main.toml", "transplant = { ", "transplant = { offsets = [2, 3], ")
    project.load_pipeline("main").run()
