import pytest

import hedgelens
from hedgelens.cli import main
from hedgelens.errors import InputError
from hedgelens.threads import get_thread_count


@pytest.mark.parametrize(
    ("function_name", "arguments"),
    [
        (
            "hedgelens.api.capturing.convert_prompts",
            ["capture", "model.gguf", "prompts.txt", "--layer", "1"],
        ),
        ("hedgelens.probe", ["probe", "run"]),
        ("hedgelens.load_probe", ["probe", "run", "--apply", "paper"]),
    ],
)
def test_threads_option_sets_thread_count(tmp_path, monkeypatch, function_name, arguments):
    def report_thread_count(*args, **kwargs):
        raise InputError(f"{get_thread_count()} threads")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("Why?")
    monkeypatch.setattr(hedgelens.Run, "from_folder", lambda path: None)
    monkeypatch.setattr(function_name, report_thread_count)
    (tmp_path / "model.gguf").touch()
    with pytest.raises(SystemExit, match="7 threads"):
        main([*arguments, "--threads", "7"])
    with pytest.raises(SystemExit, match="`threads` is 0; expected an integer from 1"):
        main([*arguments, "--threads", "0"])
