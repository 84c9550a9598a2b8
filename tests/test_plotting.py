import numpy as np
import pytest
from matplotlib import pyplot

import dotime
from tests.support import arms, row, write_release


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def lines(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def test_a_panel_shows_both_arms_the_window_the_query_and_the_prediction(demo):
    episode, results = demo[60], dotime.evaluate("Mean", demo[55:65])
    guess, step = (
        results.queries.filter(episode=60)["prediction"].item(),
        episode.query_time_idx.item(),
    )
    for predictions in (results, results.queries.select("episode", "prediction"), [guess]):
        _, hidden, _, outcome = dotime.plot(episode, predictions).axes
        drawn = lines(outcome)
        np.testing.assert_array_equal(drawn["observational"][:, 1], episode.x_obs[:, 3])
        np.testing.assert_array_equal(drawn["intervened"][:, 1], episode.x_int[:, 3])
        assert drawn["query"].tolist() == [[step, episode.y_true.item()]]
        assert drawn["prediction"].tolist() == [[step, guess]]
    assert (outcome.patches[0].get_x(), outcome.patches[0].get_width()) == (step - 9, 9)
    assert hidden.get_title("left") == "1: U (hidden)"
    assert np.isnan(lines(hidden)["observational"][:, 1]).all()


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
