import dataclasses
import tracemalloc

import numpy as np
import pytest

import dotime
from dotime.baselines import Regressor
from tests.support import random_suite, suite_of


class Ridge:
    def fit(self, X, y):
        self.X, self.y = X, y
        self.weights = np.linalg.solve(X.T @ X + np.eye(X.shape[1]), X.T @ y)

    def predict(self, X):
        assert np.isfinite(X).all()
        return X @ self.weights


def test_it_learns_the_effect_of_the_dose(demo):
    train, test = demo.filter("back_door").split(0.7)
    mine, mean = (
        dotime.evaluate(m, test).pooled["mae"] for m in (Regressor(Ridge(), 1).fit(train), "Mean")
    )
    assert mine < 0.6 * mean


@pytest.mark.slow
def test_it_trains_on_finite_numbers_for_the_queries_that_scoring_counts():
    suite = random_suite(0, n=80)[0]
    model = Regressor(Ridge(), lags=3).fit(suite)
    estimator, results = model.estimator, dotime.evaluate("Mean", suite)
    scored = results.queries.drop_nulls("y_true").filter(self_query=False, no_history=False)
    assert len(scored) == results.pooled["n"]
    assert len(estimator.y) == len(scored) + len(scored.drop_nulls(["y_obs", "onset_step"]))
    assert estimator.X.dtype == np.float64
    assert np.isfinite(estimator.X).all()
    problems = list(random_suite(1, n=80)[0].problems())
    for problem, together in zip(problems, model.predict_batch(problems), strict=True):
        assert together == pytest.approx(model.predict(problem))
        assert together.shape == problem.query_target.shape


def test_a_change_of_units_changes_its_predictions_alike(demo):
    def rescaled(episode):
        spec = dataclasses.replace(
            episode.intervention, values=episode.intervention.values * 1e3 + 7
        )
        arms = {name: getattr(episode, name) * 1e3 + 7 for name in ("x_obs", "x_int", "y_true")}
        return dataclasses.replace(episode, intervention=spec, **arms)

    model, test = Regressor(Ridge(), lags=2).fit(demo[20:]), demo[:20]
    plain, other = (
        np.concatenate(model.predict_batch(list(suite.problems())))
        for suite in (test, suite_of([rescaled(episode) for episode in test]))
    )
    assert other == pytest.approx(plain * 1e3 + 7, abs=0.1)


def test_fitting_one_estimator_on_two_folds_leaves_the_first_model_as_it_was(demo):
    estimator, problem = Ridge(), next(demo.problems())
    first = Regressor(estimator).fit(demo[50:])
    before = first.predict(problem)
    Regressor(estimator).fit(demo[:50])
    assert first.predict(problem) == before


def test_misuse_is_explained(demo):
    with pytest.raises(dotime.UsageError, match=r"an object with fit\(X, y\)"):
        Regressor(Ridge)
    with pytest.raises(dotime.UsageError, match="not fitted"):
        Regressor(Ridge()).predict(next(demo.problems()))
    with pytest.raises(dotime.UsageError, match="no query to train on"):
        Regressor(Ridge()).fit(
            demo.with_queries("SELECT episode, 0 AS var, 50 AS step FROM episodes")
        )


def with_static(suite, **columns):
    return suite_of(
        [
            dataclasses.replace(
                episode,
                metadata=episode.metadata
                | dict(zip(columns, values, strict=True))
                | {"dotime": {"static": list(columns)}},
            )
            for episode, *values in zip(suite, *columns.values(), strict=True)
        ]
    )


@pytest.mark.slow
def test_static_attributes_are_matched_by_name(demo):
    age, weight = np.random.default_rng(0).normal(size=(2, 200)).tolist()
    train = with_static(demo, age=age, weight=weight)
    model = Regressor(Ridge(), 1).fit(train)
    reordered = with_static(demo, weight=weight, site=["a"] * 200, age=age)
    assert model.predict(next(reordered.problems())) == model.predict(next(train.problems()))
    with pytest.raises(dotime.UsageError, match="numbers in static_age, which has text"):
        model.predict(next(with_static(demo[:1], age=["old"], weight=[1]).problems()))


@pytest.mark.slow
def test_a_static_attribute_may_mix_text_and_numbers(demo):
    suite = with_static(demo, ward=[7, "B", None, 7.0] * 50)
    assert suite.features(1)["static_ward"][:4].to_list() == ["7", "B", None, "7"]
    model, problems = Regressor(Ridge(), 1).fit(suite), list(suite[:4].problems())
    for problem, together in zip(problems, model.predict_batch(problems), strict=True):
        assert together == pytest.approx(model.predict(problem))


@pytest.mark.slow
def test_a_static_id_adds_a_bounded_number_of_columns(demo):
    plain, named = (
        Regressor(Ridge(), 1).fit(suite).estimator.X
        for suite in (demo, with_static(demo, patient=[f"p{i}" for i in range(200)]))
    )
    assert named.shape[1] == plain.shape[1] + 100


def test_small_problems_are_not_padded_to_a_huge_one(demo):
    tiled = {arm: np.tile(getattr(demo[0], arm), (2000, 1)) for arm in ("x_obs", "x_int")}
    huge = dotime.Problem.from_episode(dataclasses.replace(demo[0], **tiled))
    model, small = Regressor(Ridge(), 1).fit(demo), list(demo[:60].problems())
    problems = [*small[:30], huge, *small[30:]]
    tracemalloc.start()
    try:
        together = model.predict_batch(problems)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 << 20
    assert np.concatenate(together) == pytest.approx([model.predict(p)[0] for p in problems])


def test_predicting_checks_what_it_is_given_and_what_the_estimator_gives(demo):
    model = Regressor(Ridge(), 1).fit(demo)
    assert model.predict_batch([]) == []
    with pytest.raises(dotime.UsageError, match="predicts Problems"):
        model.predict(demo[0])
    model.estimator.predict = lambda X: np.zeros(1)
    with pytest.raises(dotime.UsageError, match="Ridge gave 1 numbers for 3 rows"):
        model.predict_batch(list(demo[:3].problems()))


def test_codes_match_whether_they_were_read_as_text_or_as_numbers(demo):
    model = Regressor(Ridge(), 1).fit(with_static(demo[:30], site=["1", "2", "3A"] * 10))
    as_text, as_numbers = (
        model.predict_batch(list(with_static(demo[30:32], site=codes).problems()))
        for codes in (["1", "2"], [1.0, 2.0])
    )
    np.testing.assert_array_equal(as_numbers, as_text)


class Remembering(Ridge):
    n_rows = 0

    def fit(self, X, y):
        self.n_rows += len(X)


def test_each_fit_starts_from_the_estimator_as_it_was_given(demo):
    estimator = Remembering()
    model = Regressor(estimator, 1)
    counts = [model.fit(demo[:10]).estimator.n_rows for _ in range(2)]
    assert (estimator.n_rows, counts[0]) == (0, counts[1])


@pytest.fixture(scope="module")
def repeated():
    """Twelve units of noise, four copies of each, which only a leak can predict."""
    x = np.tile(np.random.default_rng(0).normal(size=(12, 20, 2)), (4, 1, 1))
    driven = np.broadcast_to((np.arange(20) >= 15)[:, None] & [True, False], x.shape)
    return dotime.from_arrays(x_int=x, driven=driven, episodes={"unit": np.arange(48) % 12})


@pytest.mark.slow
@pytest.mark.parametrize("cv", [None, 3, "KFold", "ShuffleSplit", "GroupKFold", "LeaveOneOut"])
def test_a_search_never_tests_on_a_unit_that_it_fitted(repeated, cv):
    selection = pytest.importorskip("sklearn.model_selection")
    from sklearn.neighbors import KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if isinstance(cv, str):
        cv = selection.KFold(4, shuffle=True) if cv == "KFold" else getattr(selection, cv)()
    search = selection.GridSearchCV(
        KNeighborsRegressor(), {"n_neighbors": [1]}, cv=cv, scoring="neg_mean_absolute_error"
    )
    model = Regressor(make_pipeline(StandardScaler(), search), 1).fit(repeated)
    assert model.estimator[-1].best_score_ < -0.3  # a copy of the row would give 0
    assert search.cv is cv
    assert not hasattr(search, "best_score_")


@pytest.mark.slow
def test_a_search_within_a_search_still_runs(repeated):
    selection = pytest.importorskip("sklearn.model_selection")
    from sklearn.linear_model import RidgeCV

    search = selection.GridSearchCV(RidgeCV(), {"fit_intercept": [True, False]}, cv=3)
    model = Regressor(search, 1).fit(repeated)
    assert np.isfinite(model.estimator.best_score_)
    with pytest.raises(dotime.UsageError, match="a search needs two units"):
        Regressor(search).fit(repeated[::12])


@pytest.mark.parametrize("flat_in_training", [True, False])
@pytest.mark.parametrize(
    ("factors", "level"), [([1, 1e3, 1], 0), ([1e3, 1, 1e-3], 0), ([1, 1, 1], 273.0)]
)
def test_after_a_flat_history_no_unit_of_measure_matters(factors, level, flat_in_training):
    rng = np.random.default_rng(0)
    x = np.zeros((40, 12, 3))
    x[:, 8:] = rng.uniform(1, 2, (40, 1, 1))
    if not flat_in_training:
        x[:30, :8] = rng.normal(size=(30, 8, 3))
    driven = np.broadcast_to((np.arange(12) >= 8)[:, None] & [True, False, False], x.shape)

    def predictions(values):
        suite = dotime.from_arrays(x_int=values, driven=driven, targets=[1, 2])
        model = Regressor(Ridge(), 2).fit(suite[:30])
        return np.array(model.predict_batch(list(suite[30:].problems())))

    assert (predictions(x * factors + level) - level) / factors[1:] == pytest.approx(predictions(x))
