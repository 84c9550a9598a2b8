"""A lazy sequence of episodes."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Self, cast, overload

import numpy as np

from dotime.core.episode import Episode
from dotime.core.notebook import html_table
from dotime.core.numbers import flag, generator, to_tensors, torch, whole_number, with_tensors
from dotime.errors import NotFoundError, UsageError, first_few, unknown, wrong_kind
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.inputs.batches import training_batch
from dotime.inputs.features import feature_table
from dotime.inputs.problem import Problem, problems_in
from dotime.inputs.visibility import Shown
from dotime.places import StorageOptions, place_of
from dotime.published.registry import SuiteMetadata
from dotime.store.cache import cache_root
from dotime.store.index import episode_column
from dotime.store.reader import EpisodeReader, open_reader
from dotime.store.same_data import Footprint
from dotime.suite.epochs import plan_epoch
from dotime.suite.locate import SuiteLike, source_of
from dotime.suite.splits import assign_parts, checked_shares
from dotime.tables.keys import Names, episode_names
from dotime.views.source import Source

if TYPE_CHECKING:
    import polars as pl

    from dotime.views.query import Params, UserTables
    from dotime.views.results import GivenResults

NO_STRUCTURE = "_all"


class BenchmarkSuite:
    """Episodes that are read only when touched. A selection is a suite too, and copies nothing.

    `load_benchmark`, `open_suite`, `convert` and `from_frame` return one. It is a sequence:
    `suite[7]` is an Episode by position, `suite["name"]` one by name, and `suite[:9]` a selection.
    It pickles as a reference to its folder, so it is cheap to hand to workers.

    The constructor makes a suite of your own episodes, which lasts as long as you refer to it,
    unless you save it.

    Args:
        meta: The suite's name, version and description.
        episodes: Its Episodes.

    Raises:
        DataError: An episode's fields do not fit each other. The message gives its position.

    Example:
        >>> demo = dotime.load_benchmark("demo")
        >>> dotime.BenchmarkSuite(demo.meta, [demo[3], demo[5]])
        BenchmarkSuite(demo@1.0.0, 2 episodes, float32)
    """

    source: Source
    format: str = "numpy"

    def __init__(self, meta: SuiteMetadata, episodes: Iterable[Episode]) -> None:
        from dotime.suite.saving import store_episodes

        self.source, self.meta = Source.whole(store_episodes(meta, episodes)), meta

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {"source": self.source, "format": self.format}

    @cached_property
    def meta(self) -> SuiteMetadata:
        """The suite's name, version, origin and size, whatever the selection."""
        return self.source.stored.meta

    @property
    def path(self) -> Path | str:
        """The suite's folder, or its URL without any credentials."""
        folder = self.source.stored.folder
        return folder.path or str(folder)

    @property
    def ids(self) -> Sequence[int]:
        """The `episode` key of each episode, in this suite's order."""
        return self.source.episodes

    def __len__(self) -> int:
        return len(self.source.episodes)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, self.source.episodes)

    @overload
    def __getitem__(self, key: int | str) -> Episode: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Episode | Self:
        """An episode by position or name, or a slice of the suite."""
        if isinstance(key, slice):
            return self._subset(self.ids[key])
        if isinstance(key, str):
            return self._episode(self._names.id_of_name(key))
        try:
            episode = self.source.episodes[key]
        except IndexError:
            raise IndexError(f"position {key} is outside a suite of {len(self)} episodes") from None
        except TypeError:
            raise TypeError(
                "index a suite by position, name or slice; for several, use take()"
            ) from None
        return self._episode(episode)

    def __repr__(self) -> str:
        total = self.source.stored.starts[-1]
        count = f"{len(self):,}" + (f" of {total:,}" if len(self) < total else "")
        kind = self.source.stored.dtype + (" tensors" if self.format == "torch" else "")
        return f"BenchmarkSuite({self.meta.name}@{self.meta.version}, {count} episodes, {kind})"

    def _repr_html_(self) -> str:
        """It reads a few columns of the index and no shard, so it is quick on any suite."""
        rows, stored = self._reader.index.take(np.asarray(self.ids, np.int64)), self.source.stored

        def span(values: Any) -> str:
            ends = (values.min(), values.max()) if len(values) else ()
            return " to ".join(f"{end:,}" for end in dict.fromkeys(ends))

        structures = sorted(rows.arrow("structure").unique().drop_null().to_pylist())
        known = {
            "description": self.meta.description,
            "units": f"{len(rows.arrow('unit').unique()):,}",
            "structures": first_few(structures, 12),
            "variables": span(rows.n_vars),
            "steps": span(rows.length),
            "queries": f"{rows.n_queries.sum():,}",
            "diverged episodes": f"{rows.diverged.sum():,}" if rows.diverged.any() else "",
        }
        table = [row for row in known.items() if row[1]]
        return html_table(repr(self), table, notes=stored.caveats)

    def where(self, condition: "pl.Expr | str", params: "Params" = None) -> Self:
        """Select episodes by a condition on the `episodes` view and on your own attributes.

        Args:
            condition: A Polars expression, or what would follow WHERE in SQL.
            params: The values of the SQL's `?` (a list) or `$name` (a dict).

        Returns:
            The episodes that meet it, in this suite's order.

        Raises:
            UsageError: The condition is not valid.

        Example:
            >>> len(dotime.load_benchmark("demo").where("structure = ? AND tier > 1", ["mediator"]))
            33
        """
        from dotime.suite.conditions import episodes_where  # Polars and DuckDB

        kept = episodes_where(self.source, condition, params)
        return self._subset([episode for episode in self.ids if episode in kept])

    def take(self, episodes: "Iterable[int | str] | pl.DataFrame | pl.LazyFrame") -> Self:
        """Select episodes by id or name.

        Args:
            episodes: Ids, names, or a frame with an `episode` column, such as a query's result.

        Returns:
            Those episodes in the order given, each once.

        Raises:
            NotFoundError: One of them is not in this suite.
            UsageError: The numbers could be ids or names, which differ in this suite.

        Example:
            >>> suite = dotime.load_benchmark("demo")
            >>> len(suite.take(suite.query("FROM episodes ORDER BY effect DESC LIMIT 5")))
            5
        """
        if hasattr(episodes, "collect_schema"):
            from dotime.suite.suite_keys import episodes_in  # Polars

            ids = episodes_in(cast("pl.DataFrame", episodes), self.source)
        elif isinstance(episodes, str | int | np.integer):  # a name would be read letter by letter
            raise UsageError(f"take() wants a list of ids or names, such as [{episodes!r}]")
        elif isinstance(episodes, Iterable):
            ids = self._names.ids_of(list(episodes))
        else:
            raise wrong_kind("episodes", "a list of ids or names, or a frame", episodes)
        strays = [episode for episode in ids if episode not in self._names.selected]
        if strays:
            raise NotFoundError(f"{self!r} has no episode {first_few(strays)}")
        return self._subset(list(dict.fromkeys(ids)))

    def filter(self, structure: str) -> Self:
        """Select the episodes of one structure.

        Args:
            structure: Its name.

        Returns:
            Its episodes. If it does not occur, an empty suite, with a warning.

        Raises:
            UsageError: `structure` is not text. To select by a condition, use `where`.

        Example:
            >>> len(dotime.load_benchmark("demo").filter("back_door"))
            50
        """
        if not isinstance(structure, str):
            raise UsageError(
                f"filter() takes the name of a structure, not {type(structure).__name__}; "
                'to select by a condition, use where(), as in suite.where(pl.col("tier") > 1)'
            )
        groups = self._groups("structure")
        if structure not in groups:
            advice = str(unknown("structure", structure, groups))
            if re.search(r"[=<>]", structure):
                advice += ". To select by a condition, use where()"
            warnings.warn(f"filter() found no episodes: {advice}", stacklevel=2)
        return self._subset(groups.get(structure, []))

    def by_structure(self) -> Iterator[tuple[str, Self]]:
        """Group the episodes by structure.

        Returns:
            Each structure's name and episodes, by name. Those without one come under "_all".

        Example:
            >>> suite = dotime.load_benchmark("demo")[:60]
            >>> [(name, len(part)) for name, part in suite.by_structure()]
            [('back_door', 50), ('front_door', 10)]
        """
        groups = self._groups("structure")
        return ((name, self._subset(groups[name])) for name in sorted(groups))

    def sample(self, n: int, *, seed: int | None = 0) -> Self:
        """Select episodes at random.

        Args:
            n: How many.
            seed: The same seed gives the same episodes. None gives new ones.

        Returns:
            The episodes, in this suite's order.

        Raises:
            UsageError: The suite has fewer than `n`.

        Example:
            >>> len(dotime.load_benchmark("demo").sample(10, seed=1))
            10
        """
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 0 <= n <= len(self):
            raise UsageError(f"cannot sample {n!r} of {len(self)} episodes")
        positions = generator(seed).choice(len(self), n, replace=False)
        return self._subset([self.ids[position] for position in sorted(positions.tolist())])

    def split(
        self,
        fraction: float | Sequence[float],
        *,
        seed: int | None = 0,
        stratify: str | Sequence[str] | None = None,
    ) -> tuple[Self, ...]:
        """Divide the episodes at random into parts that share no unit.

        Args:
            fraction: Each part's share of the units, or the first share of two.
            seed: The same seed gives the same parts. None gives new ones.
            stratify: Columns of the `episodes` view, or your own attributes. Each of their values
                gets about the same shares.

        Returns:
            A suite for each part, in this suite's order. None of them is empty.

        Raises:
            UsageError: The fractions do not sum to 1, or there are fewer units than parts.

        Example:
            >>> suite = dotime.load_benchmark("demo")
            >>> [len(part) for part in suite.split([0.7, 0.1, 0.2], stratify="structure")]
            [140, 20, 40]
        """
        shares = checked_shares(fraction)
        parts = self._parts(shares, seed, stratify)
        return tuple(self._where(part == number for part in parts) for number in range(len(shares)))

    def folds(
        self, n: int, *, seed: int | None = 0, stratify: str | Sequence[str] | None = None
    ) -> list[tuple[Self, Self]]:
        """Pairs for cross-validation. Each unit is tested once, and never trained on in that pair.

        Args:
            n: The number of folds.
            seed: The same seed gives the same folds. None gives new ones.
            stratify: As in `split`.

        Returns:
            `n` pairs of (train, test).

        Raises:
            UsageError: `n` is under 2, or over the number of units.

        Example:
            >>> [len(test) for train, test in dotime.load_benchmark("demo").folds(4)]
            [50, 50, 50, 50]
        """
        n = whole_number("the number of folds", n, 2)
        parts = self._parts([1 / n] * n, seed, stratify)
        return [
            (self._where(part != k for part in parts), self._where(part == k for part in parts))
            for k in range(n)
        ]

    def without(
        self,
        other: "SuiteLike",
        *,
        cache_dir: StrPath | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Drop the episodes whose run or unit also occurs in another suite, such as training data.

        Runs are recognised by their values, whatever their ids and their measurement noise. Units
        are the same if they share a run or the series of any one variable that is their own, or if
        they have one name in one suite or its saved copies.

        Args:
            other: A suite, its name or its path.
            cache_dir: The cache in which a name is looked up.
            storage_options: Settings for a suite at a URL, such as credentials.

        Returns:
            The other episodes, in this suite's order.

        Raises:
            NotFoundError: No suite has that name.

        Example:
            >>> suite = dotime.load_benchmark("demo")
            >>> len(suite.without(suite[:30]))
            170
        """
        seen = suite_over(source_of(other, cache_root(cache_dir), storage_options))
        marks = Footprint(seen._reader, seen.ids).marks()
        return self._where(~Footprint(self._reader, self.ids).overlaps(marks))

    def with_queries(self, cells: Any) -> Self:
        """Ask about other cells than the stored queries.

        Views, batches, scoring and `save` all see the new queries. An episode's are in order of
        step and then variable, and an episode with no row has none. Where x_obs is a noisy
        reading, `y_obs` and the effect are NULL.

        Args:
            cells: SQL over this suite's views, or a frame, with the columns `episode`, `var` and
                `step`. The first two are ids or names; in SQL, numbers are ids.

        Returns:
            The same episodes, under the same ids.

        Raises:
            UsageError: A cell is repeated, outside its episode, or has no value to predict.

        Example:
            >>> asked = dotime.load_benchmark("demo").with_queries(
            ...     "SELECT episode, n_vars - 1 AS var, unnest(range(onset_step, onset_step + 10))"
            ...     " AS step FROM episodes"
            ... )
            >>> asked[0].query_time_idx.tolist()
            [28, 29, 30, 31, 32, 33, 34, 35, 36, 37]
        """
        from dotime.suite.suite_keys import questions_for  # Polars and DuckDB

        questions = questions_for(cells, self.source)
        if len(self) < self.source.stored.starts[-1]:
            questions = replace(questions, selection=np.sort(self.ids))
        questions.index_for(self.source.stored.current())  # so that any error comes now
        suite = self._over(replace(self.source, questions=questions))
        suite.meta = self.meta
        return suite

    def with_inputs(
        self, history: int | EllipsisType | None = ..., graph: bool | EllipsisType = ...
    ) -> Self:
        """Show models less: a shorter history, or no graph.

        This holds for Problems, batches, features, frames and `evaluate`, and is kept by
        selections, pickles and `save`. Views and Episodes stay whole, and so do the scales and
        baselines of the score, so results with different inputs compare.

        Args:
            history: Show only this many last rows of each history. None shows all, as a new suite
                does. Rows then count from the first that is shown, which is `first_step`.
            graph: False shows neither the graph nor the name of the structure. An argument that
                you leave out stays as it is.

        Returns:
            The same episodes, under the same ids.

        Raises:
            UsageError: `history` is not a whole number of 0 or more, or `graph` is not a flag.

        Example:
            >>> suite = dotime.load_benchmark("demo").with_inputs(history=5, graph=False)
            >>> problem = next(suite.problems())
            >>> problem.history.shape, problem.first_step, problem.graph
            ((5, 3), 23, None)
        """
        source = self.source
        if history is not ...:
            n_rows = None if history is None else whole_number("history", history)
            source = replace(source, history=n_rows)
        if graph is not ...:
            source = replace(source, graph=flag("graph", graph))
        suite = self._subset(self.ids)
        suite.source = source
        return suite

    def query(
        self,
        sql: str,
        params: "Params" = None,
        *,
        tables: "UserTables" = None,
        results: "GivenResults | None" = None,
    ) -> "pl.DataFrame":
        """Run SQL over the views of these episodes alone, as `dotime.query` does.

        Args:
            sql: The query.
            params: The values of its `?` (a list) or `$name` (a dict).
            tables: Frames of your own to join with, by the names that the SQL uses.
            results: Runs for the view `results`, as in `dotime.query`.

        Returns:
            The result, as a Polars frame.

        Raises:
            UsageError: The SQL is not valid.

        Example:
            >>> dotime.load_benchmark("demo")[:9].query("SELECT count(*) FROM queries").item()
            9
        """
        from dotime.suite.sql import query

        return query(sql, params, suites=self, tables=tables, results=results)

    def scan(
        self, view: str = "observations", *, results: "GivenResults | None" = None
    ) -> "pl.LazyFrame":
        """A view in Polars, with the rows that SQL gives.

        Args:
            view: One of observations, episodes, queries, effects, interventions, variables, edges,
                attributes, suites and results.
            results: Runs for the view `results`, as in `dotime.query`.

        Returns:
            A LazyFrame.

        Raises:
            NotFoundError: No view has that name.

        Example:
            >>> dotime.load_benchmark("demo").scan("observations").filter(episode=7).collect().shape
            (360, 8)
        """
        from dotime.suite.sql import scan

        return scan(view, suites=self, results=results)

    def problems(self, observed_future: bool = False) -> Iterator[Problem]:
        """What a model may see of each episode, as `evaluate` would give it.

        Args:
            observed_future: Show the whole observational arm. It gives the answer away where the
                arms share their noise.

        Returns:
            An iterator of Problems, in this suite's order.

        Example:
            >>> next(dotime.load_benchmark("demo").problems()).history.shape
            (28, 3)
        """
        shown = self._shown(flag("observed_future", observed_future))
        problems = chain.from_iterable(map(problems_in, shown))
        return problems if self.format == "numpy" else map(with_tensors, problems)

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = 0,
        drop_last: bool = False,
        observed_future: bool = False,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
    ) -> Iterator[dict[str, Any]]:
        """Padded arrays for training: what a model may see, and the answers.

        Args:
            size: The number of episodes in a batch.
            shuffle: Go through the episodes in a random order.
            seed: The same seed gives the same order, so pass the epoch.
            drop_last: Leave out the last step of the epoch if its batches would be smaller.
            observed_future: Show the whole observational arm.
            rank: Which of the training processes this is, from 0.
            world_size: How many there are. Given one seed, they get equal numbers of batches and
                no episode in common.
            start: How many of this rank's batches to skip, unread, to resume an epoch. A local
                suite can resume on another number of ranks, if `size * world_size` stays the same.
                A remote suite needs the same `size` and `world_size` as before.

        Returns:
            An iterator of dicts, with the keys that `dotime.collate` describes.

        Raises:
            UsageError: A number is out of range, ranks are to shuffle with no seed, or the ranks
                cannot get equal numbers of batches without `drop_last`.

        Example:
            >>> next(dotime.load_benchmark("demo").batches(32))["x_obs"].shape
            (32, 60, 3)
        """
        observed_future = flag("observed_future", observed_future)
        order, bounds = plan_epoch(
            self.source,
            size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
            start=start,
        )
        chunks = self._reader.chunks_between(order, bounds)
        batches = (
            training_batch(Shown(chunk, observed_future, self.source.limits)) for chunk in chunks
        )
        return batches if self.format == "numpy" else map(to_tensors, batches)

    def features(self, lags: int = 8) -> "pl.DataFrame":
        """A table for tabular models: a row a query, from what a model may see.

        The target is the queried variable, and the treatment the first treated one. After the keys
        `suite`, `episode` and `query` come numbers and flags, null where they do not exist:

        - `target_lag_k`, `treatment_lag_k`: the k-th row from the history's end, filled forward.
        - `target_mean`, `target_std`, `treatment_mean`, `treatment_std`: over the history.
        - `corr_lag_k`, `autocorr_lag_k`: the target's correlation with the treatment, and with
          itself, k steps earlier.
        - `dose`, `dose_mean`: the intervention's value at the query, and its mean up to there.
        - `horizon`, in steps, `time_since_onset`, `time_since_end` and `in_window`.
        - `soft`, `time_varying`: the intervention's type, which is hard if both are false.
        - `self_query`: the inputs hold the answer, so scoring sets the query apart.
        - `static_<name>`, for each static attribute.
        - `y_true`, the only answer. It is null in a diverged episode.

        Args:
            lags: How many rows of history to give, from 1 to 1,000.

        Returns:
            A Polars frame, in this suite's order.

        Raises:
            UsageError: `lags` is out of range, or the suite is empty.

        Example:
            >>> dotime.load_benchmark("demo").features(lags=2).shape
            (200, 26)
        """
        require_polars("a table of features")
        return feature_table(self._shown(observed_future=False), self.source.label, lags)

    def with_format(self, format: Literal["numpy", "torch"]) -> Self:
        """Choose between NumPy arrays and torch Tensors, for Episodes, Problems and batches.

        Args:
            format: "numpy" or "torch".

        Returns:
            A suite that shares this one's files.

        Raises:
            UsageError: torch is asked for and is not installed.

        Example:
            >>> dotime.load_benchmark("demo").with_format("numpy")[0].x_obs.dtype
            dtype('float32')
        """
        if format not in ("numpy", "torch"):
            raise unknown("format", format, ["numpy", "torch"])
        if format == "torch":
            torch()
        suite = self._subset(self.ids)
        suite.format = format
        return suite

    def save(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        version: str | None = None,
        license: str | None = None,
        description: str | None = None,
        answers: bool = True,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Write these episodes as a suite folder, which appears whole or not at all.

        Episodes are numbered afresh, and each keeps its old id as `metadata["source_episode"]`.

        Args:
            path: The folder, or an fsspec URL.
            name: The new suite's name. By default this one's.
            version: Its version. By default this one's.
            license: Its licence, such as "CC-BY-4.0". By default this one's, if it has one.
            description: What it holds. By default this one's.
            answers: False writes only what a model may see, as the test set of a challenge.
                Participants run `predict` on it, and you `score` their tables against this suite.
            overwrite: Replace a suite that is there. Other files in the folder stay.
            storage_options: Settings for the URL, such as credentials.

        Returns:
            The saved suite.

        Raises:
            UsageError: The folder holds something else, or a suite and `overwrite` is False. With
                `answers=False`, also if one episode's history holds another's answer.

        Example:
            >>> dotime.load_benchmark("demo")[:9].save("nine", name="nine")
            BenchmarkSuite(nine@1.0.0, 9 episodes, float32)
        """
        from dotime.suite.saving import SuiteLabels, save_copy

        labels = SuiteLabels(name=name, version=version, license=license, description=description)
        place = place_of(path, storage_options)
        source, answers = self.source.current(), flag("answers", answers)
        saved = save_copy(source, self._reader, place, labels, answers=answers, overwrite=overwrite)
        return self._over(Source.whole(saved))

    @cached_property
    def _reader(self) -> EpisodeReader:
        source = self.source.current()
        return open_reader(source.stored, source.index)

    def _episode(self, episode: int) -> Episode:
        found, source = self._reader[episode], self.source
        if source.history is not None or not source.graph:
            found.input_limits = source.limits  # for `collate`, as a DataLoader calls it
        return found if self.format == "numpy" else with_tensors(found)

    def _shown(self, observed_future: bool) -> Iterator[Shown]:
        for chunk in self._reader.chunks(self.ids):
            yield Shown(chunk, observed_future, self.source.limits)

    def _over(self, source: Source) -> Self:
        suite = type(self).__new__(type(self))
        suite.source, suite.format = source, self.format
        return suite

    def _subset(self, ids: Sequence[int]) -> Self:
        if isinstance(ids, list) and ids:
            unbroken = range(ids[0], ids[0] + len(ids))
            ids = unbroken if ids == list(unbroken) else ids
        suite = self._over(replace(self.source, episodes=ids))
        suite.meta, suite._reader = self.meta, self._reader
        return suite

    def _where(self, kept: Iterable[bool]) -> Self:
        return self._subset(list(compress(self.ids, kept)))

    def _parts(self, shares: list[float], seed: int | None, stratify: Any) -> list[int]:
        if stratify is None:
            names = []
        elif isinstance(stratify, Iterable) and not isinstance(stratify, str):
            names = list(stratify)
        else:
            names = [stratify]
        if not all(isinstance(name, str) for name in names):
            raise UsageError("stratify takes the names of columns, not their values")
        strata = list(zip(*map(self._column, names), strict=True)) if names else None
        return assign_parts(self._column("unit"), strata, shares, seed)

    def _column(self, name: str) -> list[Any]:
        """A column of `episodes`, or an attribute. Read without Polars, for forked workers."""
        return episode_column(self._reader.index.take(np.asarray(self.ids)), name)

    def _groups(self, column: str) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for episode, label in zip(self.ids, self._column(column), strict=True):
            groups.setdefault(label or NO_STRUCTURE, []).append(episode)
        return groups

    @cached_property
    def _names(self) -> Names:
        return episode_names(self.source)


def suite_over(source: Source, format: str = "numpy") -> BenchmarkSuite:
    """The suite of a selection that is stored already."""
    suite = BenchmarkSuite.__new__(BenchmarkSuite)
    suite.source, suite.format = source, format
    return suite


def reader_of(suite: BenchmarkSuite) -> EpisodeReader:
    """What reads a suite's index and arrays."""
    return suite._reader
