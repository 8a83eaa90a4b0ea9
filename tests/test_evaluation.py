import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import evaluation


def assert_class_scores_match(counts, gold, predicted, **options):
    expected = metrics.precision_recall_fscore_support(
        gold, predicted, zero_division=np.nan, **options
    )
    scores = counts.compute_class_scores().values()
    actual = [[row[key] for row in scores] for key in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(np.array(actual, float), expected)


@pytest.mark.filterwarnings("ignore:A single label")
@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_single_label_metrics_match_scikit_learn(pairs):
    predicted, gold = zip(*pairs, strict=True)
    label_sets = ([{label} for label in labels] for labels in (predicted, gold))
    counts = evaluation.ClassMatches(*label_sets, range(4)).count_classes()
    assert evaluation.compute_accuracy(predicted, gold) == pytest.approx(
        metrics.accuracy_score(gold, predicted)
    )
    assert counts.compute_macro_f1() == pytest.approx(
        metrics.f1_score(gold, predicted, average="macro")
    )
    assert counts.compute_mcc() == pytest.approx(metrics.matthews_corrcoef(gold, predicted))
    assert_class_scores_match(counts, gold, predicted, labels=range(4))


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(*[st.sets(st.integers(0, 2))] * 2), min_size=1, max_size=10))
def test_multi_label_metrics_match_scikit_learn(pairs):
    def to_indicators(label_sets):
        return [[int(label in labels) for label in range(3)] for labels in label_sets]

    predicted, gold = zip(*pairs, strict=True)
    counts = evaluation.ClassMatches(predicted, gold, range(3)).count_classes()
    indicators = to_indicators(gold), to_indicators(predicted)
    expected = metrics.f1_score(*indicators, average="micro", zero_division=0)
    assert counts.compute_micro_f1() == pytest.approx(expected)
    assert_class_scores_match(counts, *indicators)


@given(st.lists(st.tuples(*[st.integers(0, 25).map(lambda n: n / 5)] * 2), min_size=1, max_size=30))
def test_correlations_match_scipy_or_are_none(pairs):
    predicted, gold = zip(*pairs, strict=True)
    if len(set(predicted)) == 1 or len(set(gold)) == 1:
        assert evaluation.compute_pearson(predicted, gold) is None
        assert evaluation.compute_spearman(predicted, gold) is None
    else:
        assert evaluation.compute_pearson(predicted, gold) == pytest.approx(
            stats.pearsonr(predicted, gold)[0], abs=1e-9
        )
        assert evaluation.compute_spearman(predicted, gold) == pytest.approx(
            stats.spearmanr(predicted, gold)[0], abs=1e-9
        )
