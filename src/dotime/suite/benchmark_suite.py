"""Defines `BenchmarkSuite`, a sequence of episodes that can be selected, queried and batched."""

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
from dotime.views.selection import Selection

if TYPE_CHECKING:
    import polars as pl

    from dotime.views.query import Params, UserTables
    from dotime.views.results import GivenResults

NO_STRUCTURE = "_all"


class BenchmarkSuite:
    """A sequence of episodes, which are read from storage only when you use them.

    `load_benchmark`, `open_suite`, `convert` and `from_frame` all return a suite. `suite[7]` gives
    an Episode by position, `suite["name"]` gives one by name, and `suite[:9]` gives a selection. A
    selection is a suite that holds some of the episodes, without copying them. A suite pickles as a
    reference to its folder, so it is cheap to send to worker processes.

    Call the constructor to make a suite from your own Episodes. That suite is temporary: it is
    deleted once you no longer refer to it, so call `save` to keep it.

    Args:
        meta: The suite's name, version and description, as a `SuiteMetadata`.
        episodes: The Episodes to put in the suite.

    Raises:
        DataError: The fields of an episode are inconsistent. The message gives its position.

    Example:
        >>> demo = dotime.load_benchmark("demo")
        >>> dotime.BenchmarkSuite(demo.meta, [demo[3], demo[5]])
        BenchmarkSuite(demo@1.0.0, 2 episodes, float32)
    """

    source: Selection
    format: str = "numpy"

    def __init__(self, meta: SuiteMetadata, episodes: Iterable[Episode]) -> None:
        from dotime.suite.saving import store_episodes

        self.source, self.meta = Selection.whole(store_episodes(meta, episodes)), meta

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {"source": self.source, "format": self.format}

    @cached_property
    def meta(self) -> SuiteMetadata:
        """The name, version, origin and size of the whole suite, even for a selection."""
        return self.source.stored.meta

    @property
    def path(self) -> Path | str:
        """The suite's folder, or its URL without any credentials."""
        folder = self.source.stored.folder
        return folder.path or str(folder)

    @property
    def ids(self) -> Sequence[int]:
        """The id of each episode, in order. Ids are the `episode` column of the views."""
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
        """Return an episode by position or name, or a selection for a slice."""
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
        """Summarise the suite for a notebook. This reads only the index, so it is quick."""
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
        """Select the episodes that meet a condition.

        The condition can use the columns of the `episodes` view, and the suite's attributes, such
        as a patient's weight.

        Args:
            condition: A Polars expression, or the text that would follow WHERE in SQL.
            params: Values for the placeholders in the SQL: a list for `?`, or a dict for `$name`.

        Returns:
            A selection of the matching episodes, in this suite's order.

        Raises:
            UsageError: The condition is not valid.

        Example:
            >>> len(dotime.load_benchmark("demo").where("structure = ? AND tier > 1", ["mediator"]))
            33
        """
        from dotime.suite.conditions import episodes_where  # loads Polars and DuckDB

        kept = episodes_where(self.source, condition, params)
        return self._subset([episode for episode in self.ids if episode in kept])

    def take(self, episodes: "Iterable[int | str] | pl.DataFrame | pl.LazyFrame") -> Self:
        """Select episodes by id or name.

        Args:
            episodes: A list of ids or names, or a frame with an `episode` column, such as the
                result of `query`.

        Returns:
            A selection of those episodes in the order given, without repeats.

        Raises:
            NotFoundError: One of the episodes is not in this suite.
            UsageError: The numbers could be either ids or names, and would select different
                episodes. Pass names as text.

        Example:
            >>> suite = dotime.load_benchmark("demo")
            >>> len(suite.take(suite.query("FROM episodes ORDER BY effect DESC LIMIT 5")))
            5
        """
        if hasattr(episodes, "collect_schema"):
            from dotime.suite.suite_keys import episodes_in  # loads Polars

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
        """Select the episodes that have one causal structure.

        Args:
            structure: The name of the structure, such as "back_door".

        Returns:
            A selection of its episodes. If there are none, the selection is empty and a warning is
            issued.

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
        """Group the episodes by causal structure.

        Returns:
            An iterator of (name, selection) pairs, sorted by name. Episodes that have no structure
            are grouped under the name "_all".

        Example:
            >>> suite = dotime.load_benchmark("demo")[:60]
            >>> [(name, len(part)) for name, part in suite.by_structure()]
            [('back_door', 50), ('front_door', 10)]
        """
        groups = self._groups("structure")
        return ((name, self._subset(groups[name])) for name in sorted(groups))

    def sample(self, n: int, *, seed: int | None = 0) -> Self:
        """Select episodes at random, without replacement.

        Args:
            n: The number of episodes.
            seed: The random seed. Pass None for a different sample each time.

        Returns:
            A selection of `n` episodes, in this suite's order.

        Raises:
            UsageError: The suite has fewer than `n` episodes.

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
        """Split the episodes at random, for example into training and test sets.

        A unit is a group of episodes that are not independent, such as those of one patient. All
        the episodes of a unit go into the same part.

        Args:
            fraction: The share of the units that each part gets, such as `[0.7, 0.1, 0.2]`. A
                single number makes two parts, and is the share of the first.
            seed: The random seed. Pass None for a different split each time.
            stratify: The names of columns of the `episodes` view, or of attributes. The units with
                each of their values are split in about the same shares.

        Returns:
            A selection for each part, in this suite's order. No part is empty.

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
        """Make training and test sets for cross-validation.

        Each unit (see `split`) is in exactly one test set, and is not in that fold's training set.

        Args:
            n: The number of folds.
            seed: The random seed. Pass None for different folds each time.
            stratify: The columns or attributes to balance across the folds, as in `split`.

        Returns:
            A list of `n` (train, test) pairs of selections.

        Raises:
            UsageError: `n` is less than 2, or more than the number of units.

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
        """Drop the episodes that overlap with another suite, such as a model's training data.

        An episode is dropped if its run or its unit also occurs in the other suite. Runs are
        recognised by their values, even if their ids or their measurement noise differ. Two units
        count as the same if they have the same name in one suite or its saved copies, if they share
        a run, or if one continues a series that is specific to the other.

        Args:
            other: The other suite, or its name or path.
            cache_dir: The cache folder in which a name is looked up.
            storage_options: Options for fsspec, such as credentials, if `other` is a URL.

        Returns:
            A selection of the remaining episodes, in this suite's order.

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
        """Replace the queries, which say what values a model must predict.

        Views, batches, scoring and `save` all use the new queries. Each episode's queries are
        sorted by step and then by variable. An episode that has no row in `cells` gets no queries.
        If an episode's `x_obs` has measurement noise, the true untreated value is not known, so
        `y_obs` and the effect are NULL for its new queries.

        Args:
            cells: A frame, or SQL over this suite's views, with one row for each query and the
                columns `episode`, `var` and `step`. `episode` and `var` hold ids or names. Numbers
                that come from SQL are always ids.

        Returns:
            A suite with the same episodes and ids, and the new queries.

        Raises:
            UsageError: A query is repeated, lies outside its episode, or has no value to predict.

        Example:
            >>> asked = dotime.load_benchmark("demo").with_queries(
            ...     "SELECT episode, n_vars - 1 AS var, unnest(range(onset_step, onset_step + 10))"
            ...     " AS step FROM episodes"
            ... )
            >>> asked[0].query_time_idx.tolist()
            [28, 29, 30, 31, 32, 33, 34, 35, 36, 37]
        """
        from dotime.suite.suite_keys import override_for  # loads Polars and DuckDB

        override = override_for(cells, self.source)
        if len(self) < self.source.stored.starts[-1]:
            override = replace(override, selection=np.sort(self.ids))
        # Build the index here, so that any error is raised now.
        override.index_for(self.source.stored.current())
        suite = self._over(replace(self.source, override=override))
        suite.meta = self.meta
        return suite

    def with_inputs(
        self, history: int | EllipsisType | None = ..., graph: bool | EllipsisType = ...
    ) -> Self:
        """Limit what models see, by shortening the history or withholding the causal graph.

        The limits apply to Problems, batches, features, frames and `evaluate`. Selections, pickles
        and saved copies keep them. Views and Episodes still show everything. The scales and
        baselines of the scores do not change either, so you can compare results that were obtained
        with different limits. An argument that you leave out keeps its current setting.

        Args:
            history: The number of rows before the onset to show. None shows them all, as a new
                suite does. A model's rows then count from the first row shown, whose step in the
                episode is `first_step`.
            graph: Pass False to withhold both the graph and the name of the structure.

        Returns:
            A suite with the same episodes and ids, and the new limits.

        Raises:
            UsageError: `history` is not a whole number of 0 or more, or `graph` is not a boolean.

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
        """Run SQL over the views of this suite. The views hold only the selected episodes.

        Args:
            sql: The query, in DuckDB's SQL. `dotime.query` lists the views.
            params: Values for the placeholders in the SQL: a list for `?`, or a dict for `$name`.
            tables: A dict of your own frames, which the SQL can use under their keys.
            results: Scoring results to offer as the view `results`, as in `dotime.query`.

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
        """Get one of this suite's views as a Polars LazyFrame.

        Args:
            view: The name of the view: observations, episodes, queries, effects, interventions,
                variables, edges, attributes, suites or results.
            results: Scoring results to offer as the view `results`, as in `dotime.query`.

        Returns:
            A LazyFrame with the same rows that the view has in SQL.

        Raises:
            NotFoundError: No view has that name.

        Example:
            >>> dotime.load_benchmark("demo").scan("observations").filter(episode=7).collect().shape
            (360, 8)
        """
        from dotime.suite.sql import scan

        return scan(view, suites=self, results=results)

    def problems(self, observed_future: bool = False) -> Iterator[Problem]:
        """Iterate over the inputs that `evaluate` would give a model, one Problem for each episode.

        Args:
            observed_future: Show the whole untreated run, and not only the history. This can give
                the answer away if the two runs were simulated with the same noise.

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
        """Iterate over padded batches for training, with the model's inputs and the answers.

        Args:
            size: The number of episodes in a batch.
            shuffle: Go through the episodes in a random order.
            seed: The random seed for the order. Pass the epoch's number to reshuffle each epoch.
            drop_last: Drop the last training step of the epoch if its batches would not be full.
            observed_future: Show the whole untreated run, and not only the history.
            rank: The number of this process in distributed training, counted from 0.
            world_size: The number of training processes. With the same seed, they all get the same
                number of batches, and no episode goes to two of them.
            start: The number of this rank's batches to skip without reading them, to resume an
                epoch. A local suite can resume with a different number of ranks, as long as
                `size * world_size` stays the same. A remote suite needs the same `size` and
                `world_size` as before.

        Returns:
            An iterator of dicts of arrays, with the keys that `dotime.collate` describes.

        Raises:
            UsageError: A number is out of range, several ranks or a resumed epoch would shuffle
                with no seed, or the ranks cannot get equal numbers of batches without `drop_last`.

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
        """Make a table for tabular models, with one row for each query.

        The features are computed only from what a model may see. Below, the target is the queried
        variable, and the treatment is the first variable that the intervention acts on. The table
        starts with the keys `suite`, `episode` and `query`. The other columns are null where they
        are undefined:

        - `target_lag_k`, `treatment_lag_k`: the k-th value from the end of the history, with
          missing values filled forward.
        - `target_mean`, `target_std`, `treatment_mean`, `treatment_std`: the mean and standard
          deviation over the history.
        - `corr_lag_k`, `autocorr_lag_k`: the target's correlation with the treatment, and with
          itself, k steps earlier.
        - `dose`, `dose_mean`: the intervention's value at the query, and its mean up to then.
        - `horizon`: the number of steps from the start of the intervention to the query.
        - `time_since_onset`, `time_since_end`: the time since the intervention started and ended.
        - `in_window`: whether the intervention acts at the query's step.
        - `soft`, `time_varying`: the intervention's type, which is hard if both are false.
        - `self_query`: whether the answer is among the inputs. The main scores omit such queries.
        - `static_<name>`: the value of each static attribute.
        - `y_true`: the answer, which no other column holds. It is null if the simulation diverged.

        Args:
            lags: The number of lags to include, from 1 to 1,000.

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
        """Choose whether Episodes, Problems and batches hold NumPy arrays or torch Tensors.

        Args:
            format: Either "numpy" or "torch".

        Returns:
            A suite with the same episodes in that format. No data is copied.

        Raises:
            UsageError: The format is "torch", but torch is not installed.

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
        """Save these episodes as a new suite. If writing fails, no partial suite appears.

        The episodes get new ids from 0, and each keeps its old id in `metadata["source_episode"]`.

        Args:
            path: The folder to write, or an fsspec URL.
            name: The new suite's name. It defaults to this suite's name.
            version: The new suite's version. It defaults to this suite's version.
            license: The licence, such as "CC-BY-4.0". It defaults to this suite's licence, if any.
            description: A description of the data. It defaults to this suite's description.
            answers: Pass False to write only what a model may see, as the public test set of a
                challenge. Participants run `predict` on that copy, and you `score` their
                predictions against this suite.
            overwrite: Replace a suite that is already at `path`. Other files there are kept.
            storage_options: Options for fsspec, such as credentials, if `path` is a URL.

        Returns:
            The saved suite.

        Raises:
            UsageError: The folder holds something other than a suite, or holds a suite and
                `overwrite` is False. With `answers=False`, it is also raised if one episode's
                history contains another episode's answer.

        Example:
            >>> dotime.load_benchmark("demo")[:9].save("nine", name="nine")
            BenchmarkSuite(nine@1.0.0, 9 episodes, float32)
        """
        from dotime.suite.saving import SuiteLabels, save_copy

        labels = SuiteLabels(name=name, version=version, license=license, description=description)
        place = place_of(path, storage_options)
        source, answers = self.source.current(), flag("answers", answers)
        saved = save_copy(source, self._reader, place, labels, answers=answers, overwrite=overwrite)
        return self._over(Selection.whole(saved))

    @cached_property
    def _reader(self) -> EpisodeReader:
        source = self.source.current()
        return open_reader(source.stored, source.index)

    def _episode(self, episode: int) -> Episode:
        found, source = self._reader[episode], self.source
        if source.history is not None or not source.graph:
            found.input_limits = source.limits  # `collate` needs these when a DataLoader calls it.
        return found if self.format == "numpy" else with_tensors(found)

    def _shown(self, observed_future: bool) -> Iterator[Shown]:
        for chunk in self._reader.chunks(self.ids):
            yield Shown(chunk, observed_future, self.source.limits)

    def _over(self, source: Selection) -> Self:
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
        """Return a column of `episodes` or an attribute. Forked workers cannot use Polars."""
        return episode_column(self._reader.index.take(np.asarray(self.ids)), name)

    def _groups(self, column: str) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for episode, label in zip(self.ids, self._column(column), strict=True):
            groups.setdefault(label or NO_STRUCTURE, []).append(episode)
        return groups

    @cached_property
    def _names(self) -> Names:
        return episode_names(self.source)


def suite_over(source: Selection, format: str = "numpy") -> BenchmarkSuite:
    """Wrap a selection of stored episodes in a BenchmarkSuite."""
    suite = BenchmarkSuite.__new__(BenchmarkSuite)
    suite.source, suite.format = source, format
    return suite


def reader_of(suite: BenchmarkSuite) -> EpisodeReader:
    """Return the reader of a suite's index and arrays."""
    return suite._reader
