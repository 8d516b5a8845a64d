import numpy as np
import pytest
from scipy import stats

from ropeway.pipelines.comparison.statistics import Scores, against, holm, paired_p, summarise


def by_seed(values):
    return Scores(dict(enumerate(values)))


@pytest.mark.parametrize("count", [2, 3, 10])
def test_intervals_and_p_values_are_scipys(count):
    a, b = np.random.default_rng(count).normal(size=(2, count))
    summary = summarise(by_seed(a), 0.1)
    assert (summary.low, summary.high) == pytest.approx(
        stats.ttest_1samp(a, 0).confidence_interval(0.9)
    )
    assert (summary.mean, summary.std) == pytest.approx((stats.tmean(a), stats.tstd(a)))
    shuffled_with_a_stray = Scores(dict(reversed([*enumerate(b)])) | {99: 5.0})
    assert paired_p(by_seed(a), shuffled_with_a_stray) == pytest.approx(
        stats.ttest_rel(a, b).pvalue
    )


def test_folds_get_the_corrected_resampled_t():
    """For five folds, the variance of the mean grows by (1/5 + 1/4) / (1/5), which is 1.5²."""
    a, b = np.random.default_rng(0).normal(size=(2, 5))
    these, those = (Scores(dict(enumerate(x)), folds=5) for x in (a, b))
    low, high = stats.ttest_1samp(a, 0).confidence_interval(0.95)
    summary = summarise(these, 0.05)
    assert summary.high - summary.low == pytest.approx(1.5 * (high - low))
    t = stats.ttest_rel(a, b).statistic / 1.5
    assert paired_p(these, those) == pytest.approx(2 * stats.t.sf(abs(t), 4))


def test_equal_differences_get_the_sign_test():
    assert (
        paired_p(by_seed([0.3, 0.4, 0.5]), by_seed([0.2, 0.3, 0.4])) == stats.binomtest(3, 3).pvalue
    )
    assert paired_p(by_seed([1, 2]), by_seed([1, 2])) == 1


def test_holms_adjustment_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize(("rows", "seeds", "examples"), [(2, 3, None), (5, 5, None), (4, 3, 144)])
def test_with_no_true_difference_findings_stay_within_the_level(rows, seeds, examples):
    random, repeats, findings = np.random.default_rng(0), 1500, 0
    for _ in range(repeats):
        luck = random.normal(0.95, 0.01, seeds)  # which the rows share
        table = (
            random.binomial(examples, luck, (rows, seeds)) / examples
            if examples
            else random.normal(luck, 0.01, (rows, seeds))
        )
        p_values = against(
            list(map(by_seed, table)), table.mean(1).argmax(), chosen_beforehand=False
        )
        findings += min(p_values.values()) <= 0.05  # any finding at all, let alone a winner
    assert findings / repeats <= 0.05 + 2.5 * (0.05 * 0.95 / repeats) ** 0.5


def test_pairing_finds_a_gain_far_smaller_than_the_seeds_spread():
    random = np.random.default_rng(0)
    table = random.normal(0, 1, 6) + random.normal([[0.1], [0], [0]], 0.01, (3, 6))
    assert max(against(list(map(by_seed, table)), 0, chosen_beforehand=False).values()) < 0.001
