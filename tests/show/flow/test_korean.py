import numpy as np
import pytest

from examples import korean_endings as korean


def test_korean_verbs_agree_with_their_subjects():
    words, verbs = korean.sentences(np.random.default_rng(0), 3, 50)
    for ids, verb in zip(words.T, verbs):
        subject, *adverbs, thing = (korean.WORDS[i] for i in ids)
        assert len(adverbs) == 3 and set(adverbs) <= set(korean.ADVERBS)
        assert korean.ENDINGS[verb] == korean.VERBS[thing][subject.endswith("께서")]


@pytest.mark.slow
def test_open_gates_cross_a_gap_that_a_plain_rnn_cannot(tmp_path):
    results = korean.main(tmp_path, **korean.QUICK)
    assert all(found[0, 0, 0] > 0.95 for found in results.values())
    accuracy, before, _ = results["RNN"][-1, 0]
    assert accuracy < 0.6 and before < 1e-6
    accuracy, before, _ = results["GRU, gate open"][-1, 0]
    assert accuracy > 0.95 and before > 0.1 and results["LSTM, gate open"][-1, 0, 1] > 0.1
    for name in ("korean-gaps.png", "korean-sentence.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
