"""Tokens and activations from other tools: alignment, dtypes, shapes, encodings and padding."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

import hedgelens
from hedgelens import HedgelensError, Run
from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import build_labels
from tests import hub
from tests.project import ROOT

TOKENS = pd.DataFrame({"id": [*"aabbb"], "piece": ["x", " y", "=1", b"\xc3", "\n"]})
X = np.arange(15, dtype=np.float32).reshape(5, 3)
WORDS = np.array([" rain", " sun", " wind", " snow", " fog", " hail", " the", " may"])


def build_run(*responses, **options):
    """Return a run with a response for each list of pieces, in which row i has the value i."""
    rows = [(index, piece) for index, pieces in enumerate(responses) for piece in pieces]
    activations = np.arange(len(rows), dtype=np.float32)[:, None]
    return Run.from_arrays(pd.DataFrame(rows, columns=["id", "piece"]), {0: activations}, **options)


def simulate_forward_pass(response_count=40, length=20):
    """Return random tokens, and rows that hold the embedding of their own token plus noise."""
    rng = np.random.default_rng(0)
    token_ids = rng.integers(len(WORDS), size=response_count * length)
    ids = np.arange(response_count).repeat(length)
    rows = rng.standard_normal((len(WORDS), 16))[token_ids] + rng.standard_normal((len(ids), 16))
    return pd.DataFrame({"id": ids, "piece": WORDS[token_ids]}), rows.astype(np.float32)


def test_forward_pass_rows_are_rejected_by_default_and_score_chance_when_named():
    tokens, rows = simulate_forward_pass()
    with pytest.raises(HedgelensError, match=r'one position off.*alignment="reads"'):
        Run.from_arrays(tokens, {0: rows})
    run = Run.from_arrays(tokens, {0: rows}, alignment="reads")
    assert hedgelens.probe(run, offsets=1).curve["auc"][0] == pytest.approx(0.5, abs=0.08)
    with pytest.raises(HedgelensError, match='alignment="predicts"'):
        Run.from_arrays(tokens, {0: run.activations(0)}, alignment="reads")


def test_reads_alignment_shifts_within_responses_and_uses_context_tokens():
    tokens = TOKENS.assign(in_response=[True, True, False, True, True])
    run = Run.from_arrays(tokens, {0: X}, alignment="reads")
    expected = [X[[0, 2, 3]].mean(axis=0), X[0], X[2], X[3]]
    np.testing.assert_array_equal(run.get_response_activations(0), expected)


def test_anchor_without_activation_has_no_label_also_after_saving(tmp_path):
    def build_label_matrix(run):
        labels = build_labels(run.responses, EventSpec(pattern="."), None, 1, 0)
        return labels.build_label_matrix([1, 2])

    tokens = TOKENS.assign(piece="x", in_response=[True, True, False, True, True])
    run = Run.from_arrays(tokens, {0: X}, alignment="reads")
    run.save(tmp_path / "saved")
    copies = Run.from_folder(tmp_path / "saved"), Run.from_arrays(run.tokens, {0: X})
    for imported in (run, *copies):
        expected = [[np.nan, np.nan], [1, np.nan], [1, 1], [1, np.nan]]
        np.testing.assert_array_equal(build_label_matrix(imported), expected)

    complete = Run.from_arrays(tokens, {0: X})
    assert "has_activation" not in complete.tokens
    np.testing.assert_array_equal(build_label_matrix(complete)[0], [1, 1])
    with pytest.raises(HedgelensError, match="token 2: has_activation is false"):
        Run.from_arrays(tokens.assign(has_activation=False), {0: X})


def test_event_at_first_token_is_not_scored_without_its_activation():
    tokens, rows = simulate_forward_pass()
    is_first_token = ~tokens["id"].duplicated()
    tokens.loc[is_first_token, "piece"] = " may"
    result = hedgelens.probe(Run.from_arrays(tokens, {0: rows}, alignment="reads"), offsets=1)
    assert result.curve["events"][0] == (tokens["piece"][~is_first_token] == " may").sum()
    assert result.curve["text_auc"][0] == pytest.approx(0.5, abs=0.08)


def test_directory_states_its_alignment_in_model_json(tmp_path):
    tokens, rows = simulate_forward_pass()
    tokens.to_csv(tmp_path / "tokens.csv", index=False)
    np.save(tmp_path / "layer-0.npy", rows)
    with pytest.raises(HedgelensError, match="one position off"):
        Run.from_folder(tmp_path)
    (tmp_path / "model.json").write_text('{"alignment": "next"}')
    with pytest.raises(HedgelensError, match="'next'; expected one of predicts, reads"):
        Run.from_folder(tmp_path)
    (tmp_path / "model.json").write_text('{"alignment": "reads"}')
    run = Run.from_folder(tmp_path)
    np.testing.assert_array_equal(run.activations(0)[1:20], rows[:19])
    run.save(tmp_path / "saved")
    reloaded = Run.from_folder(tmp_path / "saved")
    np.testing.assert_array_equal(reloaded.activations(0), run.activations(0))


@pytest.mark.parametrize("width", [1, 2, 64])
@pytest.mark.parametrize("signal_strength", [0, 10])
def test_noise_and_synthetic_event_signal_pass_the_alignment_check(width, signal_strength):
    tokens, _ = simulate_forward_pass()
    rows = np.random.default_rng(width).standard_normal((len(tokens), width)).astype(np.float32)
    rows[tokens["piece"] == " may"] += signal_strength
    np.testing.assert_array_equal(Run.from_arrays(tokens, {0: rows}).activations(0), rows)


def test_alignment_check_separates_the_rows_of_a_real_model(tmp_path):
    prompts = hedgelens.read_prompts(ROOT / "paper/prompts/small.csv")[:24]
    revision, layers = hub.REVISIONS[hub.SMOLLM2_135M], [0, 8, 22, 29]
    run = hedgelens.capture(
        hub.SMOLLM2_135M, prompts, layers, 48, revision=revision, cache=tmp_path
    )
    has_next = (run.tokens["id"] == run.tokens["id"].shift(-1)).to_numpy()
    for layer in layers:
        rows = run.activations(layer)
        forward_rows = {layer: np.roll(rows, -1, axis=0)[has_next]}
        Run.from_arrays(run.tokens, {layer: rows})
        shifted = Run.from_arrays(run.tokens[has_next], forward_rows, alignment="reads")
        np.testing.assert_array_equal(shifted.activations(layer)[1:9], rows[1:9])
        with pytest.raises(HedgelensError, match="one position off"):
            Run.from_arrays(run.tokens[has_next], forward_rows)


class FakeTensor:
    """Like a bfloat16 PyTorch tensor on a GPU, it converts only after detach, cpu and float."""

    def __init__(self, array, pending=frozenset({"detach", "cpu", "float"})):
        self.array, self.pending = array, pending

    def __getattr__(self, name):
        if name not in self.pending:
            raise AttributeError(name)
        return lambda: FakeTensor(self.array, self.pending - {name})

    def numpy(self):
        assert not self.pending
        return self.array


@pytest.mark.parametrize(
    "value",
    [
        X.astype(ml_dtypes.bfloat16),
        X.astype(ml_dtypes.float8_e4m3fn),
        X.astype(np.int16),
        X[:, None],
        X[None],
        FakeTensor(X),
        [FakeTensor(row[None, None]) for row in X],
    ],
)
def test_dtypes_and_shapes_convert_without_loss(value, tmp_path):
    run = Run.from_arrays(TOKENS, {0: value})
    run.save(tmp_path)
    for rows in (run.get_response_activations(0), Run.from_folder(tmp_path).activations(0)):
        np.testing.assert_array_equal(rows, X, strict=True)


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_directory_reads_bfloat16_files(tmp_path, suffix):
    TOKENS.assign(piece="x").to_csv(tmp_path / "tokens.csv", index=False)
    array, file = X.astype(ml_dtypes.bfloat16)[:, None], tmp_path / f"layer-4.{suffix}"
    if suffix == "npy":
        np.save(file, array)
    else:
        save_file({"hidden": array}, file)
    np.testing.assert_array_equal(Run.from_folder(tmp_path).activations(4), X)


def test_ambiguous_and_damaged_array_files_are_rejected(tmp_path):
    TOKENS.assign(piece="x").to_csv(tmp_path / "tokens.csv", index=False)
    file = tmp_path / "layer-0.safetensors"
    save_file({"a": X, "b": X}, file)
    with pytest.raises(HedgelensError, match=r"2 tensors \(a, b\)"):
        Run.from_folder(tmp_path)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(HedgelensError, match="not a safetensors file"):
        Run.from_folder(tmp_path)
    np.save(tmp_path / "layer-0.npy", X.astype(object), allow_pickle=True)
    with pytest.raises(HedgelensError, match=r"both layer-0\.npy and layer-0\.safetensors"):
        Run.from_folder(tmp_path)
    file.unlink()
    with pytest.raises(HedgelensError, match=r"not a \.npy file of numbers"):
        Run.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("tokens", "activations", "message"),
    [
        (TOKENS, {1: X[:4]}, "4 rows for 5 tokens"),
        (TOKENS, {1: np.where(X == 10, np.nan, X)}, "in row 3, which is position 2 of b"),
        (TOKENS, {1: X.astype(float) * 1e40}, "infinity in row 0"),
        (TOKENS, {1: X[:, 0]}, r"shape \[tokens, width\]"),
        (TOKENS, {1: np.zeros((2, 3, 4))}, "must include the padding"),
        (TOKENS, {1: X.astype(ml_dtypes.bfloat16).view(np.uint16)}, "bfloat16 or float16"),
        (TOKENS, {1: X.astype(np.uint8).view("V1")}, "expected real numbers"),
        (TOKENS, {1: X.astype(complex)}, "expected real numbers"),
        (TOKENS, {1: X.astype(str)}, "expected real numbers"),
        (TOKENS, X, "a dict of arrays by layer"),
        (TOKENS.assign(id=["a", None, *"bbb"]), {1: X}, "token 2: the id is missing"),
        (TOKENS.assign(id=[*"ababb"]), {1: X}, "token 3: .*must be contiguous"),
        (TOKENS.assign(position=[1, 2, 3, 2, 1]), {1: X}, "token 4: its position"),
        (TOKENS.assign(piece=[*"abcd", np.nan]), {1: X}, "token 5: .*keep_default_na"),
        (TOKENS.assign(position=["n/a", *"2123"]), {1: X}, "token 1: position is 'n/a'"),
        (TOKENS.assign(attention_mask=0), {1: X}, "only padding"),
        (TOKENS.drop(columns="piece"), {1: X}, "column named piece"),
    ],
)
def test_invalid_arrays_are_rejected(tokens, activations, message):
    with pytest.raises(HedgelensError, match=message):
        Run.from_arrays(tokens, activations)


@pytest.mark.parametrize("text", ["Perhaps the café\n\nmay close 🙂", "也许会下雨", "Yes.\nNo."])
def test_byte_level_pieces_decode_to_the_original_text(text):
    encoded = "".join(bytes_to_unicode()[byte] for byte in text.encode())
    pieces = [encoded[start : start + 2] for start in range(0, len(encoded), 2)]
    assert build_run(pieces).prompts["response"][0] == text


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["It", "▁may", "<0x0A>", "<0xC3>", "<0xA9>", "▁▁", "</s>"], "It may\né  </s>"),
        (["It", " may", "<0x0A>"], "It may\n"),
        (["It", "Ġmay", "<|end▁of▁sentence|>"], "It may<|end▁of▁sentence|>"),
        (["b'It'", "b' \\xc3'", "b'\\xa9'", 'b"\'s"'], "It é's"),
        (["Il", "-", "Ġ", "img", "ħa", " ġ", "ejja"], "Il-Ġimgħa ġejja"),
        (["A", " café"], "A café"),
        (["Trend", " ▁", "▃", " up"], "Trend ▁▃ up"),
        (["Ġa".encode(), "▁b".encode()], "Ġa▁b"),
    ],
)
def test_unambiguous_pieces_are_decoded(pieces, expected):
    assert build_run(pieces).prompts["response"][0] == expected


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (["It", " may", "Ċ"], "mixes byte-level"),
        (["A", " caf", "Ã©"], "mixes byte-level"),
        (["It", " may", "▁rain"], "mixes SentencePiece"),
        (["A", " caf", "\ufffd", "\ufffd"], r"token 3: .*U\+FFFD"),
        (["It", "may", "rain", "in", "the", "west"] * 2, "no piece contains a space"),
    ],
)
def test_lossy_or_ambiguous_pieces_need_an_explicit_encoding(pieces, message):
    with pytest.raises(HedgelensError, match=message):
        build_run(pieces)
    assert build_run(pieces, piece_encoding="text").prompts["response"][0] == "".join(pieces)


@pytest.mark.parametrize(
    ("responses", "rows", "ended"),
    [
        ([["a", "</s>", "</s>"], ["b", "c", "</s>"], [*"def"]], [0, 3, 4, 6, 7, 8], [1, 1, 0]),
        ([["a", b"<|im_end|>", b"<|endoftext|>"], [*"bcd"]], [0, 3, 4, 5], [1, 0]),
        ([["<pad>", "a"], ["b", "[PAD]"]], [1, 2], [0, 0]),
        ([["<eos>", "<pad>"], ["a", "b"]], [2, 3], [1, 0]),
        ([["a", "</s>"], ["b", "<pad>", "c"]], [0, 1, 2, 3, 4], [0, 0]),
    ],
)
def test_padding_is_removed_with_its_rows(responses, rows, ended):
    run = build_run(*responses)
    assert run.activations(0)[:, 0].tolist() == rows and len(run.tokens) == len(rows)
    assert run.prompts["ended"].tolist() == ended


@pytest.mark.parametrize("padding", ["<|reserved_7|>", ""])
def test_unknown_padding_needs_an_attention_mask(padding):
    tokens = pd.DataFrame({"id": [*"aaabbb"], "piece": ["x", padding, padding, *"xyz"]})
    batch = np.arange(12.0).reshape(2, 3, 2)
    batch[0, 1:] = np.nan
    with pytest.raises(HedgelensError, match=r"token 3: .*may be padding"):
        Run.from_arrays(tokens, {0: batch})
    run = Run.from_arrays(tokens.assign(attention_mask=[1, 0, 0, 1, 1, 1]), {0: batch})
    assert run.activations(0)[:, 0].tolist() == [0, 6, 8, 10]


def test_identical_prompts_share_a_group_despite_the_token_groups():
    run = Run.from_arrays(TOKENS.assign(group=TOKENS["id"]), {0: X}, prompts={"b": "?", "a": "?"})
    assert run.prompts[["id", "group"]].to_numpy().tolist() == [["a", "a"], ["b", "a"]]


@pytest.mark.parametrize("name", ["In Response", "inResponse", "in-response"])
def test_column_names_ignore_case_and_word_separators(name):
    flags = [False, True, True, True, True]
    run = Run.from_arrays(TOKENS.assign(**{name: flags}), {0: X})
    assert run.tokens["in_response"].tolist() == flags
