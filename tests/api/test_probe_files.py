import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hedgelens import HedgelensError, Run, load_probe

FORMAT_1_PROBE = Path(__file__).parent / "data" / "format-1-probe.npz"


def test_probe_saved_by_the_first_release_loads_whole():
    loaded = load_probe(FORMAT_1_PROBE)
    assert (loaded.layer, loaded.model) == (3, {"name": "example"})
    expected_curve = [
        [1, 0.9792, 0.9565, 0.9938, 54, 0.4283, 0.3512, 0.5209, 0.5509, 0.4538, 0.6327],
        [2, 0.3959, 0.3326, 0.4613, 53, 0.3923, 0.3127, 0.4676, 0.0036, -0.0695, 0.0718],
    ]
    np.testing.assert_allclose(loaded.curve, expected_curve, atol=1e-4)
    tokens = {"id": ["a", "a"], "piece": [" a", " 5%"]}
    applied = loaded.apply(
        Run.from_arrays(tokens, {3: np.array([[0.0, 1], [3, 0]])}, model="example")
    )
    expected_heatmap = [[0.0023836, 0.0820636], [0.9264748, 0.0916586]]
    np.testing.assert_allclose(applied.heatmap("a"), expected_heatmap, atol=1e-6)
    assert applied.events["word"].tolist() == ["5%"]


@pytest.fixture(params=["empty", "text", "npy", "npz", "pickle", "truncated"])
def non_probe_path(request, tmp_path):
    path = tmp_path / "other.npz"
    with path.open("wb") as file:
        match request.param:
            case "text":
                file.write(b"notes")
            case "npy":
                np.save(file, np.ones(3))
            case "npz":
                np.savez(file, parameters=np.ones(3))
            case "pickle":
                np.savez(file, about=np.array([{}], object))
            case "truncated":
                file.write(FORMAT_1_PROBE.read_bytes()[:-40])
    return path


def test_load_rejects_a_file_that_is_not_a_probe(non_probe_path):
    with pytest.raises(HedgelensError, match="not a probe that hedgelens saved"):
        load_probe(non_probe_path)


def test_save_keeps_a_file_that_is_not_a_probe(non_probe_path):
    content = non_probe_path.read_bytes()
    with pytest.raises(HedgelensError, match="replaces only a probe"):
        load_probe(FORMAT_1_PROBE).save(non_probe_path)
    assert non_probe_path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "message"), [(".", "replaces only a probe"), ("missing/probe.npz", "Cannot save")]
)
def test_save_rejects_an_unusable_path(tmp_path, name, message):
    with pytest.raises(HedgelensError, match=message):
        load_probe(FORMAT_1_PROBE).save(tmp_path / name)


def test_save_replaces_a_probe_and_keeps_its_link_and_mode(tmp_path):
    path, link = tmp_path / "probe.npz", tmp_path / "link.npz"
    load_probe(FORMAT_1_PROBE).save(path)
    path.chmod(0o640)
    link.symlink_to(path)
    load_probe("paper").save(link)
    pd.testing.assert_frame_equal(load_probe(path).curve, load_probe("paper").curve)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def test_failed_save_keeps_the_previous_probe(tmp_path, monkeypatch):
    def write_until_disk_is_full(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    path = FORMAT_1_PROBE.copy_into(tmp_path)
    monkeypatch.setattr(np, "savez_compressed", write_until_disk_is_full)
    with pytest.raises(HedgelensError, match="No space left on device"):
        load_probe("paper").save(path)
    assert path.read_bytes() == FORMAT_1_PROBE.read_bytes()
    assert list(tmp_path.iterdir()) == [path]
