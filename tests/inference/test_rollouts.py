import itertools
import shutil

import numpy as np
import pytest

import hedgelens
from hedgelens import Edit
from hedgelens.backend.capture_targets import TokenScores
from hedgelens.backend.requests import Request
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.pipeline.continuations import read_continuations
from hedgelens.probing.word_lists import find_word_tokens
from tests import tiny
from tests.backend.helpers import decode_in_order

PIECES = {256: b" a", 32: b" ", 98: b"b", 99: b"c"}
WORDS = ["a", "bc"]  # one token unless a letter follows, and two tokens


@pytest.fixture
def base_run(tiny_gguf_path, tmp_path):
    return hedgelens.capture(tiny_gguf_path, ["Why?", "How?"], [], 12, cache=tmp_path)


def restrict_to_four_tokens(weights):
    weights["model.embed_tokens"][:, 0] = 8
    weights["lm_head"][:, 0] = -30
    weights["lm_head"][list(PIECES), 0] = 0


def test_rollout_probability_matches_exact_enumeration(write_tiny_gguf, load_model, tmp_path):
    path, last, samples = write_tiny_gguf(edit_weights=restrict_to_four_tokens), 6, 600
    corpus = hedgelens.capture(path, ["Why?"], [], last, temperature=1, cache=tmp_path)._corpus
    stored = corpus.load()["tokens"][0].tolist()
    tags = [{"site": 0, "last": last, "joins": anchor < 3} for anchor in range(4)]
    specs = [
        RolloutSpec(
            0,
            anchor,
            last - anchor,
            sample_count=samples,
            stops_at_stored_token=anchor < 3,
            tags=tags[anchor],
        )
        for anchor in (1, 2, 3)
    ]
    rollouts = Rollouts("", corpus, 0, lambda: specs, [TokenScores(tuple(WORDS))])
    tables = rollouts.load()
    assert (
        tables.tokens.groupby(["fork", "sample"]).size() == 1
    ).any()  # some samples stopped early

    model, errors = load_model(path), []
    for _, samples_at_anchor in read_continuations(
        tables, rollouts.get_scores(WORDS).load(), corpus.load(), WORDS
    ):
        anchor = samples_at_anchor.anchor
        paths = list(itertools.product(PIECES, repeat=last - anchor))
        outputs = decode_in_order(
            model,
            [Request("", corpus.get_prefix_ids(0, anchor), path_ids) for path_ids in paths],
            target_token_ids=[],
        )
        probabilities = np.exp([sum(output.log_probability) for output in outputs])
        assert probabilities.sum() == pytest.approx(1, abs=0.01)
        texts = ([PIECES[token] for token in [*stored[:anchor], *path]] for path in paths)
        event_positions = [
            {position for position, _ in find_word_tokens(text, WORDS)} for text in texts
        ]
        estimates = {
            (t,): samples_at_anchor.estimate_probabilities()[:, t - anchor - 1]
            for t in range(anchor + 1, last + 1)
        }
        estimates[4, 5] = samples_at_anchor.estimate_window_probability(4, 5)
        for positions, estimate in estimates.items():
            exact = probabilities @ [bool(events & set(positions)) for events in event_positions]
            assert exact > 0.02
            errors.append((estimate.mean() - exact) / (estimate.std() / samples**0.5))
    assert np.abs(errors).max() < 3 and np.sqrt(np.mean(np.square(errors))) < 1.5


def test_greedy_rollout_reproduces_response_and_is_cached(base_run, decode_counts):
    stored = base_run.tokens[base_run.tokens["id"] == "2"]
    for _ in range(2):
        rollout = base_run.fork("2", 4, 8, temperature=0)
        assert rollout[["position", "token"]].to_numpy().tolist() == (
            stored[["position", "token"]][4:].to_numpy().tolist()
        )
    assert decode_counts["generated"] == 1


def test_forced_text_scores_match_decoder(base_run, model):
    rollout = base_run.fork("1", 0, 2, forced=" ab", samples=3, words=["a"])
    request = Request("", base_run.prompts["prompt_tokens"][0], [256, 98])

    def select_targets(preceding_ids):
        return (256,) if preceding_ids[-1] == 256 else (256, *b"aA")

    [expected] = decode_in_order(model, [request], target_token_ids=select_targets)
    for _, sample in rollout.groupby("sample"):
        assert sample["forced"].tolist() == [True, True, False, False]
        np.testing.assert_allclose(sample["log_probability"][:2], expected.log_probability, 1e-2)
        np.testing.assert_allclose(sample["mass"][:2], expected.target_probability, 1e-2)
    assert rollout[~rollout["forced"]].groupby("position")["token"].nunique().max() > 1


@pytest.mark.parametrize(
    ("layer", "coefficient", "is_changed"),
    [
        (0, 0, [False] * 4),
        (0, 2, [True] * 4),
        (tiny.LAYER_COUNT - 1, 2, [True, False, False, False]),
    ],
    ids=["a zero coefficient", "an early layer", "the last layer"],
)
def test_edit_affects_expected_offsets_of_forced_text(base_run, layer, coefficient, is_changed):
    edit = Edit(0, layer, coefficient * np.linspace(-1, 1, tiny.WIDTH))
    unedited, edited = (
        base_run.fork("1", 3, forced="wxyz", edits=edits, words=["a"]) for edits in ([], [edit])
    )
    assert (unedited["mass"] != edited["mass"]).tolist() == is_changed


def test_edited_and_unedited_samples_share_random_numbers(base_run):
    edit_lists = [], [Edit(0, 0, np.zeros(tiny.WIDTH))]
    unedited, edited = (base_run.fork("1", 3, 5, samples=4, edits=edits) for edits in edit_lists)
    assert unedited["token"].equals(edited["token"])


def test_rollout_key_is_stable(base_run, monkeypatch):
    monkeypatch.setattr(
        type(base_run._corpus), "get_prefix_ids", lambda _, response, anchor: [*range(anchor)]
    )
    monkeypatch.setattr(base_run._corpus.model_handle, "identity", {"repo": "a/b"})
    spec = RolloutSpec(0, 1, 2, "x", stops_at_stored_token=True, edits=(Edit(0, 1, np.ones(2)),))
    assert Rollouts("", base_run._corpus, 0, lambda: [spec], []).keys == ["97c82c255d7988f6c124"]


def test_new_words_and_deleted_scores_replay_stored_tokens(base_run, tmp_path, decode_counts):
    options = {"forced": "x", "samples": 3, "edits": [Edit(3, 0, np.ones(tiny.WIDTH))], "layers": 1}
    first = base_run.fork("1", 3, 5, words=["a"], **options)
    rescored = base_run.fork("1", 3, 5, words=["b"], **options)
    assert first["token"].equals(rescored["token"]) and not first["mass"].equals(rescored["mass"])
    shutil.rmtree(tmp_path / "arrays")
    replayed = hedgelens.capture(
        base_run._corpus.model_handle._source.path, ["Why?"], [], 12, cache=tmp_path
    )
    replayed = replayed.fork("1", 3, 5, words=["a"], **options)
    for column in ("mass", "log_probability", "layer_1"):
        np.testing.assert_allclose(replayed[column].tolist(), first[column].tolist(), atol=0.02)
    assert decode_counts == {"generated": 3, "replayed": 6}


def test_rollout_returns_activations_and_edit_replaces_row(base_run):
    last = tiny.LAYER_COUNT - 1
    original, donor = (
        base_run.fork(id, 3, forced="xy", layers=[0, last], words="a") for id in "12"
    )
    edits = [Edit(1, last, donor[f"layer_{last}"][1], replaces=True)]
    edited = base_run.fork("1", 3, forced="xy", edits=edits, layers=last, words="a")
    assert edited[f"layer_{last}"][1].tobytes() == donor[f"layer_{last}"][1].tobytes()
    assert edited["mass"].tolist() == pytest.approx(
        [original["mass"][0], donor["mass"][1]], rel=1e-3
    )


def test_samples_depend_on_prompt_anchor_and_seed_but_not_batch(
    project, finished_project, tmp_path
):
    def sample_tokens(pipeline, anchors, seed=0):
        specs = [RolloutSpec(*anchor, 6, temperature=50.0, sample_count=2) for anchor in anchors]
        corpus = pipeline.context.datasets.first_corpus
        tokens = Rollouts("", corpus, seed, lambda: specs, []).load().tokens
        return [tuple(sample) for _, sample in tokens.groupby(["fork", "sample"])["token"]]

    batched = sample_tokens(project.load_pipeline(), [(0, 1), (0, 0), (1, 1), (1, 0)])
    assert len(set(batched)) == 8  # at this temperature the seed decides the tokens
    other_pipeline = finished_project.copy(tmp_path / "elsewhere").load_pipeline()
    assert (
        sample_tokens(other_pipeline, [(1, 0)])
        == batched[-2:]
        != sample_tokens(other_pipeline, [(1, 0)], seed=1)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": 9}, "no prompt with the id '9'"),
        ({"anchor": 13}, "from 0 to 12"),
        ({"anchor": 1.5}, "anchor.*integer"),
        ({"samples": 10**9}, "samples.*100000"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 5000}, "too long"),
        ({"forced": [9999]}, "outside the vocabulary"),
        ({"edits": [np.ones(3)]}, "instance of Edit"),
        ({"edits": [Edit(0, 0, [1.0])]}, "width 64"),
    ],
)
def test_invalid_rollout_argument_is_refused(base_run, arguments, message):
    with pytest.raises(ValueError, match=message):
        base_run.fork(**{"id": "1", "anchor": 2, "max_tokens": 2} | arguments)
