import io
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import dotime
from dotime.plotting import suite_means
from dotime.scoring.scales import Scales
from tests.scoring.models import log_tail
from tests.support import random_suite

ONSET = 10


def paired(effects, scales=1.0, noise=0.0, **labels):
    """The variables are a dose, an outcome whose history has an SD of `scales`, and a driver."""
    n = len(effects)
    x_obs = np.tile([[1.0], [-1.0]], (n, ONSET, 3))
    x_int = x_obs.copy()
    x_int[:, :, 1] += noise
    x_int[:, ONSET:] += np.array([[1000, effect, 500] for effect in effects])[:, None]
    driven, queries = np.zeros((2, *x_obs.shape), bool)
    driven[:, ONSET : ONSET + 4, 0] = queries[:, ONSET + 2] = True
    scales = np.reshape(scales, (-1, 1, 1))
    return dotime.from_arrays(
        x_obs * scales,
        x_int * scales,
        driven=driven,
        queries=queries,
        drivers=[2],
        episodes=labels or None,
    )


def marks(figure, kind):
    return [line.get_xdata().tolist() for line in figure.axes[0].lines if line.get_gid() == kind]


def means(figure):
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    return dict(zip(names, np.ravel(marks(figure, "mean")).round(6), strict=True))


def caption(figure):
    return figure.get_supxlabel().replace("\n", " ")


@pytest.mark.slow
def test_sizes_do_not_cancel_and_ignore_scale_doses_and_drivers():
    suite = paired(
        [2, -2, 3, -3],
        [5000, 5000, 0.001, 0.001],
        structure=["a", "a", "b", "b"],
        shared_noise=[True] * 4,
    )
    figure = dotime.plot(suite)
    assert list(means(figure).items()) == [("b (2)", 3), ("a (2)", 2)]
    _, over_time, treated = figure.axes
    for line, size in zip(over_time.lines, (2, 3), strict=True):
        np.testing.assert_allclose(line.get_xydata(), [[step, size] for step in range(10)])
    assert treated.patches[0].get_data().values.tolist() == [1] * 4 + [0] * 6
    assert "noise" not in caption(figure)


@pytest.mark.slow
def test_the_demo_agrees_with_its_arrays(demo):
    sizes, scales = {}, dotime.evaluate("Mean", demo).queries["scale"]
    for episode in demo:
        var, step = episode.query_target.item(), episode.query_time_idx.item()
        obs, scale = episode.x_obs[:, var], scales[episode.id]
        sizes.setdefault(f"{episode.structure} (50)", []).append(
            log_tail(abs(episode.x_int[step, var] - obs[step]) / scale)
        )
    expected = {name: np.mean(own) for name, own in sizes.items()}
    assert means(dotime.plot("demo")) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_diverged_episodes_and_self_queries_are_left_out_and_counted(demo):
    first, second, *others = demo[:6]
    first.metadata["diverged"] = True
    treated = second.intervention.targets
    second = replace(
        second, query_target=np.array(treated), y_true=second.x_int[second.query_time_idx, treated]
    )
    figure = dotime.plot(dotime.BenchmarkSuite(demo.meta, [first, second, *others]))
    assert means(figure) == means(dotime.plot(demo[2:6]))
    assert "1 that diverged, and 1 with no such variable" in caption(figure)
    with pytest.raises(dotime.UsageError, match="every episode diverged"):
        dotime.plot(dotime.BenchmarkSuite(demo.meta, [first]))


@pytest.mark.slow
@pytest.mark.parametrize("n_units", [30, 600])
def test_intervals_count_units_and_not_their_copies(n_units):
    effects = np.random.default_rng(0).uniform(1, 3, n_units)
    suite = paired(effects.repeat(4), unit=np.arange(n_units).repeat(4))
    ((low, high),) = marks(dotime.plot(suite), "interval")
    assert high - low == pytest.approx(2 * 1.96 * effects.std() / n_units**0.5, rel=0.2)


@pytest.mark.slow
def test_a_few_units_have_no_interval_and_show_their_episodes():
    figure = dotime.plot(paired([1, 2, 3, 1, 2, 3], unit=[0, 0, 0, 1, 1, 1]))
    assert np.isnan(marks(figure, "interval")).all()
    assert marks(figure, "episodes") == [[1, 2, 3, 1, 2, 3]]
    assert "no interval" in caption(figure)


@pytest.mark.slow
@pytest.mark.parametrize("explosion", [1e9, 1e200])
def test_one_unstable_run_does_not_carry_the_mean(explosion):
    (mean,) = means(dotime.plot(paired([1] * 99 + [explosion]))).values()
    assert mean == pytest.approx(0.99 + 0.1 * (1 + np.log(explosion / 10)))


@pytest.mark.slow
def test_noise_that_the_arms_do_not_share_is_shown():
    figure = dotime.plot(paired([0, 0], noise=0.5))
    assert marks(figure, "noise") == marks(figure, "mean") == [[0.5]]
    assert "do not share their noise" in caption(figure)


@pytest.mark.slow
def test_the_variant_stands_in_for_the_structure():
    figure = dotime.plot(paired([1, 2], variant=["low", "high"]))
    assert means(figure) == {"high (1)": 2, "low (1)": 1}
    assert figure.axes[0].get_title("left").endswith("by variant")


@pytest.mark.slow
@pytest.mark.parametrize(("n", "n_rows"), [(60, 60), (90, 80)])
def test_many_structures_of_any_name_share_one_line(n, n_rows):
    figure = dotime.plot(paired([2] * n, structure=[rf"$\bad_{i}$" for i in range(n)]))
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(means(figure)) == n_rows
    assert ("11 others (11)" in means(figure)) == (n > n_rows)
    assert len(figure.axes[1].lines) == 1


@pytest.mark.slow
def test_a_suite_that_asks_only_about_doses_shows_its_other_variables():
    suite = paired([2, 4]).with_queries("SELECT episode, 0 AS var, 12 AS step FROM episodes")
    figure = dotime.plot(suite)
    assert means(figure) == {"all (2)": 3}
    assert figure.axes[0].get_title("left") == "Effect from the onset on"


@pytest.mark.slow
def test_one_arm_shows_values_while_half_of_the_episodes_last():
    runs = np.arange(3.0)[:, None, None] + np.zeros((3, 9, 2))
    suite = dotime.from_arrays(x_obs=runs, length=[2, 4, 9], var_names=["volume", r"$\bad$"])
    figure = dotime.plot(suite)
    figure.savefig(io.BytesIO(), dpi=30)
    assert [axes.get_title("left") for axes in figure.axes] == ["volume", r"$\bad$"]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [1, 1, 1.5, 1.5]
    assert "values, not effects" in caption(figure)


@pytest.mark.slow
def test_plans_are_aligned_on_their_onsets():
    driven = np.arange(8)[:, None] >= np.array([3, 5])[:, None, None]
    runs = np.dstack([driven * 7.0, driven])
    suite = dotime.from_arrays(
        x_int=runs, driven=driven & [False, True], episodes={"variant": ["_a", r"$\b$"]}
    )
    figure = dotime.plot(suite)
    figure.savefig(io.BytesIO(), dpi=30)
    for line in figure.axes[0].lines[:2]:
        assert line.get_ydata().tolist() == (7 * (line.get_xdata() >= 0)).tolist()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"$\b$", "_a"]


def test_what_cannot_be_drawn_is_refused(demo):
    for arguments, message in [
        ([demo[:0]], "no episodes"),
        ([demo, [1.0]], "for one episode"),
        ([3], "not a int"),
    ]:
        with pytest.raises(dotime.UsageError, match=message):
            dotime.plot(*arguments)


@pytest.mark.slow
def test_reading_in_parts_changes_nothing(demo, monkeypatch):
    def numbers():
        figure = dotime.plot(demo.take(range(199, 0, -3)))
        return np.concatenate([line.get_xydata() for axes in figure.axes for line in axes.lines])

    whole = numbers()
    monkeypatch.setattr("dotime.store.reader.CHUNK_EPISODES", 30)
    np.testing.assert_allclose(numbers(), whole)


@pytest.mark.slow
def test_a_part_with_no_effect_does_not_stop_the_others(demo, monkeypatch):
    episodes = list(demo[:4])
    episodes[0].metadata["diverged"] = episodes[1].metadata["diverged"] = True
    monkeypatch.setattr("dotime.store.reader.CHUNK_EPISODES", 2)
    suite = dotime.BenchmarkSuite(demo.meta, episodes)
    assert means(dotime.plot(suite)) == means(dotime.plot(demo[2:4]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_lines_agree_with_the_views(seed):
    suite, _ = random_suite(seed, 60)
    episodes = suite_means.grouped_episodes(suite)[0].with_columns(group=pl.lit("all"))
    values = suite.query("""
        SELECT 'var ' || var AS name, regime, step, avg(value) AS expected
        FROM observations JOIN episodes USING (episode) WHERE NOT diverged GROUP BY ALL
    """)
    means = suite_means.mean_values(suite, episodes, 12)[0].drop_nulls("mean")
    means = means.join(values, on=["name", "regime", "step"], how="left")
    assert len(means) > 20
    np.testing.assert_allclose(means["mean"], means["expected"], atol=1e-12)

    one_each = suite.with_queries("""
        SELECT episode, max(var) AS var, max(step) AS step
        FROM effects JOIN variables USING (episode, var)
        WHERE role = 'observed' AND effect IS NOT NULL AND steps_since_onset = 0 GROUP BY episode
    """)
    cells = one_each.query("FROM effects SEMI JOIN queries USING (episode, var) ORDER BY episode")
    cells = cells.drop_nulls("effect")
    scale = Scales(suite.source.stored).at(*cells["episode", "var"].to_numpy().T)["scale"]
    cells = cells.with_columns(size=log_tail(abs(cells["effect"].to_numpy()) / scale))
    expected = cells.group_by(step="steps_since_onset").agg(pl.col("size", "in_window").mean())
    effects = suite_means.effects(one_each, episodes, 10)
    found = effects.lines.join(effects.window, on="step").join(expected, on="step")
    assert len(found) > 2
    np.testing.assert_allclose(found["mean", "treated"], found["size", "in_window"])
