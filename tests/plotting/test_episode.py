import numpy as np
import polars as pl
import pytest

import dotime
from tests.support import arms, row, write_release


def shaded(axes):
    spans = [shade for shade in axes.collections if shade.get_label() == "intervention"]
    return [path.get_extents().intervalx.tolist() for one in spans for path in one.get_paths()]


def lines(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def test_a_panel_shows_both_arms_the_window_the_query_and_the_prediction(demo):
    episode, results = demo[60], dotime.evaluate("Mean", demo[55:65])
    guess, step = (
        results.queries.filter(episode=60)["prediction"].item(),
        episode.query_time_idx.item(),
    )
    for predictions in (results, results.queries.select("episode", "prediction"), [guess]):
        _, _, outcome = dotime.plot(episode=episode, predictions=predictions).axes
        drawn = lines(outcome)
        np.testing.assert_array_equal(drawn["observational"][:, 1], episode.x_obs[:, 3])
        np.testing.assert_array_equal(drawn["intervened"][:, 1], episode.x_int[:, 3])
        assert drawn["query"].tolist() == [[step, episode.y_true.item()]]
        assert drawn["prediction"].tolist() == [[step, guess]]
    assert shaded(outcome) == [[step - 9.5, step + 0.5]]


def test_a_hidden_variable_has_a_panel_only_on_request(demo):
    assert [axes.get_title("left")[0] for axes in dotime.plot(demo[60]).axes] == ["0", "2", "3"]
    (hidden,) = dotime.plot(demo[60], variables="U").axes
    assert hidden.get_title("left") == "1: U (hidden)"
    assert np.isnan(lines(hidden)["observational"][:, 1]).all()


@pytest.mark.slow
def test_forty_variables_with_any_names_render(tmp_path):
    metadata = {
        "query_time_idx": [7],
        "graph": {"columns": [rf"$\bad_{var}$" for var in range(40)]},
    }
    suite = dotime.open_suite(
        write_release(tmp_path / "s", [row(x=arms(n_vars=40), metadata=metadata)])
    )
    figure = dotime.plot(suite[0])
    figure.savefig(tmp_path / "wide.png", dpi=30)
    assert len(figure.axes) == 40
    assert len(dotime.plot(suite[0], variables=[r"$\bad_3$", 5]).axes) == 2


def test_a_scenario_is_drawn_on_its_clock(benchmark_folder):
    episode = dotime.open_suite(benchmark_folder)[0]
    drawn = lines(dotime.plot(episode, history=4).axes[0])
    np.testing.assert_array_equal(drawn["observational"][:, 0], episode.obs_times[26:])
    with pytest.raises(dotime.UsageError, match="do not fit"):
        dotime.plot(episode, [1.0, 2.0])


def test_each_treatment_is_shaded_on_its_own_schedule():
    driven = np.zeros((1, 12, 3), bool)
    driven[0, [4, 5, 9], 0] = driven[0, 7, 1] = True
    plan = dotime.from_arrays(x_int=100 + np.arange(36.0).reshape(1, 12, 3), driven=driven)[0]
    first, second, outcome = dotime.plot(plan).axes
    assert shaded(first) == [[3.5, 5.5], [8.5, 9.5]]
    assert shaded(second) == [[6.5, 7.5]]
    assert shaded(outcome) == [[3.5, 5.5], [6.5, 7.5], [8.5, 9.5]]
    assert "observational" not in lines(outcome)
    assert outcome.get_ylim()[0] > 90


def test_a_run_with_no_intervention_is_drawn_whole():
    figure = dotime.plot(dotime.from_arrays(x_obs=np.arange(900.0).reshape(1, 900, 1))[0])
    assert figure.get_suptitle() == "Episode 0 · no intervention · one arm"
    assert {name: len(xy) for name, xy in lines(figure.axes[0]).items()} == {"observational": 900}
    assert not shaded(figure.axes[0])


@pytest.mark.slow
def test_quantiles_are_a_range_around_the_median(demo):
    results = dotime.evaluate(lambda problem: {0.1: [-1], 0.5: [2], 0.9: [4]}, demo[:2])
    table = pl.DataFrame({"episode": 1, "quantile": [0.9, 0.1, 0.5], "prediction": [4, -1, 2]})
    step = demo[1].query_time_idx.item()
    for predictions in (results, table):
        axes = dotime.plot(demo[1], predictions).axes[demo[1].query_target.item()]
        assert lines(axes)["prediction"].tolist() == [[step, 2]]
        assert axes.collections[-1].get_label() == "quantiles 0.1 to 0.9"
        assert axes.collections[-1].get_segments()[0].tolist() == [[step, -1], [step, 4]]


def test_a_baseline_that_stood_in_is_not_drawn_as_the_model(demo):
    results = dotime.evaluate(lambda problem: [1 / problem.id], demo[:2], on_error="record")
    drawn = lines(dotime.plot(demo[0], results).axes[demo[0].query_target.item()])
    assert "baseline (the model failed)" in drawn
    assert "prediction" not in drawn


def test_a_prediction_outside_the_episode_is_refused(demo):
    with pytest.raises(dotime.UsageError, match="it has no step -1"):
        dotime.plot(demo[0], {"episode": [0], "step": [-1], "var": [0], "prediction": [1.0]})


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_several_models_each_have_a_name_and_a_colour(demo, tmp_path):
    episode = demo[1]
    varx = dotime.evaluate("VARX", demo[:2], both_arms=True)
    broken = dotime.evaluate(lambda _: [1 / 0], demo[:2], on_error="record", name="_broken")
    broken.save(tmp_path / "saved.parquet")
    pl.DataFrame({"episode": [1], "prediction": [7.0]}).write_csv(tmp_path / "_mine.csv")
    figure = dotime.plot(episode, [varx, tmp_path / "saved.parquet", tmp_path / "_mine.csv"])
    axes = figure.axes[-1]
    own = varx.queries.row(1, named=True)
    expected = {
        "VARX": own["prediction"],
        "VARX, no intervention": own["obs_prediction"],
        "baseline (_broken failed)": own["mean"],
        "_mine": 7,
    }
    for label, value in expected.items():
        assert lines(axes)[label].tolist() == [[own["step"], pytest.approx(value)]]
    assert {*expected, "VARX, quantiles 0.1 to 0.9"} <= set(legend(figure))
    colours = {line.get_label(): line.get_color() for line in axes.lines}
    assert len({colours[name] for name in ("VARX", "_mine", "intervened", "observational")}) == 4
    assert axes.get_ylim()[1] > 7


@pytest.mark.slow
def test_models_are_named_by_a_dict_or_numbered(demo):
    mean = dotime.evaluate("Mean", demo[:2])
    assert legend(dotime.plot(demo[0], [mean, mean]))[-2:] == ["Mean #1", "Mean #2"]
    assert legend(dotime.plot(demo[0], {"$a$": mean, "b": [2.0]}))[-2:] == ["$a$", "b"]
    assert legend(dotime.plot(demo[0], {"episode": [0], "prediction": [2.0]}))[-1] == "prediction"
    with pytest.raises(dotime.UsageError, match=r"late: these results.*did not score"):
        dotime.plot(demo[0], {"early": mean, "late": dotime.evaluate("Mean", demo[5:7])})
    with pytest.raises(dotime.UsageError, match="up to 40 models, not 41"):
        dotime.plot(demo[0], [mean] * 41)
