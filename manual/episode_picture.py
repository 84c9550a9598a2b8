"""Draw the labelled episode that the manual and the README show.

Run it as: python -m manual.episode_picture
"""

from pathlib import Path

from matplotlib.figure import Figure

import dotime

PICTURE = Path(__file__).parents[1] / "docs" / "concepts" / "episode.png"
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#444444"


def draw(episode):
    figure = Figure(figsize=(9, 5), layout="constrained")
    treatment, outcome = figure.subplots(2, sharex=True)
    onset, last = episode.intervention.window[0], episode.intervention.window[-1]
    [treated], [queried] = episode.intervention.targets, episode.query_target
    for axes, var, label in ((treatment, treated, "treatment A"), (outcome, queried, "outcome Y")):
        axes.axvspan(onset, last, color="0.92")
        axes.axvline(onset, color=GREY, linestyle=":")
        axes.plot(episode.x_int[:, var], color=ORANGE)
        axes.plot(episode.x_obs[:, var], color=BLUE)
        axes.set(ylabel=label, xlim=(0, episode.length - 1), ylim=(-1.3, 2.6))
        axes.spines[["top", "right"]].set_visible(False)
    outcome.set_xlabel("step")

    for start, end, label in ((0, onset, "history"), (onset, last, "window")):
        treatment.annotate("", (start, 2.2), (end, 2.2), arrowprops={"arrowstyle": "<->"})
        treatment.text((start + end) / 2, 2.3, label, ha="center")
    point_at(treatment, "onset", (onset, 1.8), (onset - 7, 1.5))
    arm = "interventional arm (x_int)"
    point_at(treatment, arm, (last, episode.x_int[last, treated]), (last + 4, 1.9), ORANGE)
    arm = "observational arm (x_obs)"
    point_at(treatment, arm, (last - 2, episode.x_obs[last - 2, treated]), (last + 4, -1.1), BLUE)

    [step], [answer] = episode.query_time_idx, episode.y_true
    without = episode.x_obs[step, queried]
    outcome.plot(step, answer, "o", color="black", fillstyle="none", markersize=10)
    point_at(outcome, "query: the value to predict (y_true)", (step, answer), (last + 4, 2.2))
    outcome.annotate("", (step, without), (step, answer), arrowprops={"arrowstyle": "<->"})
    point_at(outcome, "effect", (step, (answer + without) / 2), (last + 6, 1.3))
    return figure


def point_at(axes, label, point, text_at, color=GREY):
    arrow = {"arrowstyle": "->", "color": color, "shrinkB": 5}
    axes.annotate(label, point, text_at, color=color, arrowprops=arrow)


if __name__ == "__main__":
    draw(dotime.load_benchmark("demo")[7]).savefig(PICTURE, dpi=120)
