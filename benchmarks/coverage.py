"""Measure how often the 95% intervals cover the true value.

Run it as `python -m benchmarks.coverage`. It prints tables for errors on dot-Continuous-v1, for
simulated events and counts, and for effects. Each model is scored once. The suite's units are then
dealt at random into samples, and `by` and `compare` treat each sample as a cell of a breakdown. The
true value is the score on the whole suite.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from polars import col

import dotime

SIZES = (10, 20, 50, 200)
TABLE_SIZES = (2, 10, 20)
NOISE = 0.3  # in scales
METRIC = "scaled_mae"
EVENT_SIZES = (8, 30, 60, 200, 1000)
EFFECT_SIZES = (20, 50, 200, 1000)
# For each outcome: its mean without and with treatment, and how to draw it.
OUTCOMES = {
    "binary, risk 1% or 3%": ((0.01, 0.03), lambda rng, mean: rng.binomial(1, mean)),
    "binary, risk 10% or 30%": ((0.1, 0.3), lambda rng, mean: rng.binomial(1, mean)),
    "binary, risk 5% or 95%": ((0.05, 0.95), lambda rng, mean: rng.binomial(1, mean)),
    "Poisson, mean 0.2 or 0.6": ((0.2, 0.6), lambda rng, mean: rng.poisson(mean)),
    "geometric, mean 0.25 or 0.75": (
        (0.25, 0.75),
        lambda rng, mean: rng.geometric(1 / (1 + mean)) - 1,
    ),
}


class Simulation:
    def __init__(self, suite: dotime.BenchmarkSuite, seed: int):
        asked = suite.query("SELECT DISTINCT episode FROM queries WHERE NOT self_query")
        self.suite = suite.where("list_contains(?, episode)", [asked["episode"].to_list()])
        self.mean = dotime.evaluate("Mean", self.suite)
        self.varx = dotime.evaluate("VARX", self.suite)
        self.ids = self.mean.queries["episode"]
        if len(self.ids) != self.mean.pooled["n_units"]:
            raise SystemExit("the simulation needs a suite with one query a unit")
        self.seed, rng = seed, np.random.default_rng(seed)
        # Each gives Mean's or VARX's answer by the toss of a coin, so none is better.
        self.equals = [self._mixture(rng, 0.5, f"model {n}", 0) for n in range(max(TABLE_SIZES))]

    def share(self, trial: Callable, size: int, n_samples: int) -> float:
        """The share of samples of `size` units for which `trial` says True."""
        rng, outcomes = np.random.default_rng([self.seed, size]), []
        while len(outcomes) < n_samples:
            n_now = min(len(self.ids) // size, n_samples - len(outcomes))
            samples = rng.permutation(len(self.ids)) // size
            # The units left over are one more cell, which is dropped.
            samples = np.minimum(samples, n_now)
            outcomes += trial(samples, rng).filter(col("sample") < n_now)["outcome"].to_list()
        return float(np.mean(outcomes))

    def covers_score(self, samples, rng):
        cells = self.mean.by(self._key(samples))
        return _covering(cells, METRIC, self.mean.pooled[METRIC])

    def covers_difference(self, samples, rng):
        pairs = dotime.compare(self.mean, self.varx, by=self._key(samples), pairwise=True)
        truth = self.mean.pooled[METRIC] - self.varx.pooled[METRIC]
        in_the_rows_order = pl.when(model="Mean").then(truth).otherwise(-truth)
        return _covering(pairs, "difference", in_the_rows_order)

    def calls_a_model_worse(self, samples, rng, n_models):
        chosen = rng.choice(len(self.equals), n_models, replace=False)
        return self._any_worse([self.equals[number] for number in chosen], samples)

    def calls_a_noisy_copy_worse(self, samples, rng, n_models):
        """Models that add noise to VARX differ on every unit, which the coin's do not."""
        queries, runs = self.varx.queries, []
        for number in range(n_models):
            noise = rng.normal(0, NOISE, len(queries))
            table = queries.select("episode", prediction=col("prediction") + col("scale") * noise)
            runs.append(dotime.score(table, self.suite, name=f"copy {number}"))
        return self._any_worse(runs, samples)

    def calls_a_model_worse_beside_a_near_copy(self, samples, rng):
        runs = [self.equals[number] for number in rng.choice(len(self.equals), 2, replace=False)]
        return self._any_worse([*runs, self._near_copy(runs[0], runs[1], samples)], samples)

    def finds_a_difference(self, samples, rng, with_near_copy):
        """Between Mean and a model that halves its errors. The copy is one of Mean."""
        halfway = (col("prediction") + col("y_true")) / 2
        table = self.mean.queries.select("episode", prediction=halfway)
        runs = [self.mean, dotime.score(table, self.suite, name="better")]
        if with_near_copy:
            runs.append(self._near_copy(self.mean, self.varx, samples))
        board = dotime.compare(runs, by=self._key(samples)).filter(model="Mean")
        return board.select("sample", outcome=col("difference_ci_low") > 0)

    def calls_seeds_worse(self, samples, rng, n_rows, n_seeds):
        """A seed's coin is bent at random, as a training is lucky or not. The rows are equal."""
        runs = []
        for row in range(n_rows):
            for seed in range(n_seeds):
                chance_in_sample = rng.random(samples.max() + 1)
                runs.append(self._mixture(rng, chance_in_sample[samples], f"row {row}", seed))
        return self._any_worse(runs, samples)

    def _key(self, samples):
        return col("episode").replace_strict(self.ids, pl.Series(samples)).alias("sample")

    def _mixture(self, rng, chance_of_varx, name, seed):
        answers = [results.queries["prediction"] for results in (self.varx, self.mean)]
        chosen = np.where(rng.random(len(self.ids)) < chance_of_varx, *answers)
        table = pl.DataFrame({"episode": self.ids, "prediction": chosen})
        return dotime.score(table, self.suite, name=name, seed=seed)

    def _near_copy(self, original, other, samples):
        """It gives the answers of `other` on three units of each sample."""
        differs = pl.int_range(pl.len()).over(pl.lit(pl.Series(samples))) < 3
        chosen = pl.when(differs).then(other.queries["prediction"]).otherwise("prediction")
        table = original.queries.select("episode", prediction=chosen)
        return dotime.score(table, self.suite, name="near copy")

    def _any_worse(self, runs, samples):
        pairs = dotime.compare(runs, by=self._key(samples), pairwise=True)
        differs = (col("difference_ci_low") > 0) | (col("difference_ci_high") < 0)
        return pairs.group_by("sample").agg(outcome=differs.any())


class EventSimulation:
    """A trial that treats half of its units, and scores the true mean and "no event"."""

    def __init__(self, outcome: str, n_units: int, seed: int):
        means, draw = OUTCOMES[outcome]
        self.rng = np.random.default_rng(seed)
        dose = self.rng.integers(2, size=n_units)
        mean = np.array(means)[np.outer(dose, [0, 0, 1])]
        x = np.dstack([np.outer(dose, [0, 0, 1]), draw(self.rng, mean)]).astype(float)
        driven = np.zeros(x.shape, bool)
        driven[:, -1, 0] = True
        units = {"unit": np.arange(n_units)}
        suite = dotime.from_arrays(x_int=x, driven=driven, episodes=units)
        self.ids = pl.Series("episode", list(suite.ids))
        self.true, self.none = (
            dotime.score(pl.DataFrame([self.ids]).with_columns(prediction=own), suite, name=name)
            for name, own in (("true", mean[:, -1]), ("none", 0.0))
        )

    def outcomes(self, size: int, n_samples: int) -> dict[str, pl.Series]:
        """For each sample, whether an interval covers the truth. Null where it has none."""
        metric = self.true.default_metric
        truth = self.true.pooled[metric]
        difference = truth - self.none.pooled[metric]
        in_the_rows_order = pl.when(model="true").then(difference).otherwise(-difference)
        scores, differences = [], []
        n_at_once = min(len(self.ids) // size, n_samples)
        for _ in range(-(-n_samples // n_at_once)):
            samples = np.minimum(self.rng.permutation(len(self.ids)) // size, n_at_once)
            key = col("episode").replace_strict(self.ids, pl.Series(samples)).alias("sample")
            pairs = dotime.compare(self.true, self.none, by=key, pairwise=True)
            # The last cell holds the units that are left over.
            scores.append(_covering(self.true.by(key), metric, truth)[:n_at_once])
            differences.append(_covering(pairs, "difference", in_the_rows_order)[:n_at_once])
        return {
            "score": pl.concat(scores)["outcome"][:n_samples],
            "difference": pl.concat(differences)["outcome"][:n_samples],
        }


def paired_events(n_units: int, seed: int) -> dotime.Results:
    """The true risks of an event: 10% without a drug and 20% with it. The arms share noise."""
    draws = np.random.default_rng(seed).random((n_units, 3))
    x_obs = np.dstack([np.zeros(draws.shape), draws < 0.1])
    x_int, driven = x_obs.copy(), np.zeros(x_obs.shape, bool)
    x_int[:, -1, 0], x_int[:, -1, 1], driven[:, -1, 0] = 1, draws[:, -1] < 0.2, True
    labels = {"unit": np.arange(n_units), "shared_noise": True}
    suite = dotime.from_arrays(x_obs, x_int, driven=driven, episodes=labels)
    table = pl.DataFrame({"episode": suite.ids}).with_columns(prediction=0.2, obs_prediction=0.1)
    return dotime.score(table, suite, both_arms=True)


def effect_outcomes(results, metric, size, n_samples, seed):
    """For each sample, whether its interval covers the whole suite's value. Null if it has none."""
    rng, ids = np.random.default_rng([seed, size]), results.queries.filter("scored")["episode"]
    n_at_once, outcomes = min(len(ids) // size, n_samples), []
    for _ in range(-(-n_samples // n_at_once)):
        samples = pl.Series(np.minimum(rng.permutation(len(ids)) // size, n_at_once))
        key = col("episode").replace_strict(ids, samples, default=None).alias("sample")
        cells = results.by(key, metric=metric)[:n_at_once]
        outcomes.append(_covering(cells, metric, results.pooled[metric])["outcome"])
    return pl.concat(outcomes)[:n_samples]


def _covering(table, name, truth):
    is_inside = (col(f"{name}_ci_low") <= truth) & (truth <= col(f"{name}_ci_high"))
    return table.select("sample", outcome=is_inside)


def rows_of(simulation):
    """For each row of the table: its trial, and the least and most allowed at each size."""
    rows = {
        "covers Mean's `scaled_mae`": (simulation.covers_score, dict.fromkeys(SIZES, (0.92, 1))),
        "covers Mean minus VARX": (simulation.covers_difference, {20: (0.86, 1), 200: (0.92, 1)}),
    }
    for n_models in TABLE_SIZES:
        trial = partial(simulation.calls_a_model_worse, n_models=n_models)
        label = f"calls one of {n_models} equal models worse"
        rows[label] = (trial, dict.fromkeys(SIZES, (0, 0.09)))
    trial = partial(simulation.calls_a_noisy_copy_worse, n_models=10)
    rows["calls one of 10 noisy copies of VARX worse"] = (trial, dict.fromkeys(SIZES, (0, 0.09)))
    trial = simulation.calls_a_model_worse_beside_a_near_copy
    label = "calls one of 2 equal models and a near-copy worse"
    rows[label] = (trial, dict.fromkeys(SIZES, (0, 0.09)))
    for with_near_copy in (False, True):
        trial = partial(simulation.finds_a_difference, with_near_copy=with_near_copy)
        label = "finds that halving Mean's errors helps" + ", beside a near-copy" * with_near_copy
        rows[label] = (trial, {50: (0.9, 1), 200: (0.9, 1)})
    for n_rows, n_seeds in ((2, 2), (2, 3), (5, 3)):
        trial = partial(simulation.calls_seeds_worse, n_rows=n_rows, n_seeds=n_seeds)
        label = f"calls one of {n_rows} rows of {n_seeds} seeds worse"
        rows[label] = (trial, dict.fromkeys(SIZES, (0, 0.12)))
    return rows


def print_row(label, cells):
    print(f"| {label} |", " | ".join(cells), "|", flush=True)


def print_header(label, sizes):
    print_row(label, [f"{size:,} units" for size in sizes])
    print("|" + "---|" * (1 + label.count("|")) + "---:|" * len(sizes))


def continuous_table(suite, options):
    """Print the table, and yield the figures that are outside their limits."""
    simulation = Simulation(suite, options.seed)
    print_header("how often a table", SIZES)
    for label, (trial, limits) in rows_of(simulation).items():
        n_samples = options.samples if label.startswith("covers") else options.tables
        shares = {size: simulation.share(trial, size, n_samples) for size in SIZES}
        print_row(label, [f"{share:.1%}" for share in shares.values()])
        for size, (least, most) in limits.items():
            if not least <= shares[size] <= most:
                yield f"{label}, at {size} units"


def event_table(options):
    """Each cell has the coverage and, in brackets, the share of samples that get an interval."""
    print_header("outcome | interval of", EVENT_SIZES)
    for outcome in OUTCOMES:
        simulation = EventSimulation(outcome, options.population, options.seed)
        by_size = {size: simulation.outcomes(size, options.event_samples) for size in EVENT_SIZES}
        for kind in ("score", "difference"):
            cells = []
            for size, outcomes in by_size.items():
                given = outcomes[kind].drop_nulls()
                share = len(given) / options.event_samples
                cells.append(f"{given.mean():.0%} ({share:.0%})" if share >= 0.01 else "none")
                if share >= 0.01 and given.mean() < 0.88:
                    yield f"the {kind} of {outcome}, at {size} units"
            print_row(f"{outcome} | {kind}", cells)


def effect_table(suite, options):
    """Each cell has the coverage and, in brackets, the share of samples that get an interval."""
    print_header("interval of", EFFECT_SIZES)
    varx, naive = (dotime.evaluate(name, suite, both_arms=True) for name in ("VARX", "NaiveOLS"))
    events = paired_events(options.population, options.seed)
    for label, results, metric in (
        ("VARX's `effect_skill`", varx, "effect_skill"),
        ("NaiveOLS's `effect_skill`", naive, "effect_skill"),
        ("VARX's `effect_sign`", varx, "effect_sign"),
        ("`effect_skill` of the true risks, 10% and 20%", events, "effect_skill"),
    ):
        cells = []
        for size in EFFECT_SIZES:
            outcomes = effect_outcomes(results, metric, size, options.event_samples, options.seed)
            given = outcomes.drop_nulls()
            share = len(given) / len(outcomes)
            cells.append(f"{given.mean():.0%} ({share:.0%})" if share >= 0.01 else "none")
            if share >= 0.25 and given.mean() < 0.88:
                yield f"{label}, at {size} units"
        print_row(label, cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["continuous", "events", "effects"], help="one table")
    parser.add_argument("--suite", default="dot-Continuous-v1", help="its name or its folder")
    parser.add_argument("--samples", type=int, default=3000, help="for each coverage")
    parser.add_argument("--tables", type=int, default=400, help="for each rate of calls")
    parser.add_argument("--event-samples", type=int, default=1000, help="for events and effects")
    parser.add_argument("--population", type=int, default=100_000, help="units of each outcome")
    parser.add_argument("--seed", type=int, default=0)
    options, misses = parser.parse_args(), []
    if options.only != "events":
        is_name = options.suite == parser.get_default("suite")
        suite = (dotime.load_benchmark if is_name else dotime.open_suite)(options.suite)
    if options.only in (None, "continuous"):
        misses += continuous_table(suite, options)
        print()
    if options.only in (None, "events"):
        misses += event_table(options)
        print()
    if options.only in (None, "effects"):
        misses += effect_table(suite, options)
    if misses:
        raise SystemExit(f"outside the limits: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
