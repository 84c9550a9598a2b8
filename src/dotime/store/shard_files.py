"""Provide a suite's shards as local files, fetching remote ones into the cache."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from dotime.errors import DataError, DownloadError
from dotime.format.manifest import MANIFEST, Manifest
from dotime.places import Place
from dotime.places.remote import Remote
from dotime.store.derived import DERIVED, REMOTE, derive, mark_used
from dotime.store.quota import Claim, cache_limit
from dotime.workers import look_ahead

FETCHES = 4  # Several run at once, since one connection seldom uses all the bandwidth.


class ShardFiles:
    """The shards of a suite in a folder, which are read where they are."""

    def __init__(self, place: Place, manifest: Manifest, root: Path) -> None:
        self.place, self.manifest, self.root = place, manifest, root

    def __len__(self) -> int:
        return len(self.manifest.shards)

    def __iter__(self) -> Iterator[Path]:
        for shard in range(len(self)):
            with self.opened(shard) as path:
                yield path

    def name(self, shard: int) -> str:
        return self.place / self.manifest.shards[shard].file

    @contextmanager
    def opened(self, shard: int) -> Iterator[Path]:
        paths, claim = self.held([shard], f"reading {self.name(shard)}")
        with claim:
            yield paths[0]

    def held(self, shards: Iterable[int], job: str, remedy: str = "") -> tuple[list[Path], Claim]:
        """Return the paths of these shards, and the claim that keeps them from being deleted."""
        return [Path(self.name(shard)) for shard in shards], Claim(self.root, {}, job)

    def layout(self) -> tuple[list[int], bool]:
        """Return each shard's number of episodes, and whether they have schema 2's columns."""
        from dotime.format.shards import count_episodes  # pyarrow is slow to import

        return count_episodes(Path(str(self.place)), self.manifest)

    def verify(self, shard: int, path: Path) -> str:
        """Check an opened shard's md5, and return it."""
        from dotime.format.shards import verify_md5

        return verify_md5(path, self.manifest.shards[shard].md5)

    def to_verify(self) -> Iterable[tuple[int, Path]]:
        """Return the shards whose md5s the first open must check, with their numbers."""
        return enumerate(self)

    def copy_index(self, name: str, to: Path, check: Callable[[Path], object]) -> None:
        shutil.copyfile(self.place / name, to)
        check(to)


class RemoteShardFiles(ShardFiles):
    """The shards of a suite at a URL.

    Each is fetched whole, because fetching a part can cost as much, and it cannot be verified.
    """

    place: Remote

    def held(self, shards: Iterable[int], job: str, remedy: str = "") -> tuple[list[Path], Claim]:
        shards = list(shards)
        claim = Claim(self.root, self.sizes(shards), job, remedy)
        try:
            return list(look_ahead(self.fetched, shards, threads=FETCHES, ahead=FETCHES)), claim
        except BaseException:
            claim.close()
            raise

    def sizes(self, shards: Iterable[int]) -> dict[str, int]:
        """Return the room that each shard needs, by its name in the cache."""
        return {self._cached_name(shard): self._size(shard) for shard in shards}

    def fetched(self, shard: int) -> Path:
        """Fetch a shard unless it is in the cache. The caller must have a claim on it."""
        name = f"{REMOTE}/{self._cached_name(shard)}"
        path = derive(self.root, name, partial(self._fetch, shard))
        mark_used(path)
        return path

    def layout(self) -> tuple[list[int], bool]:
        """Take the layout from the manifest. Each shard is compared with it on arrival."""
        counts = [shard.n_episodes or 0 for shard in self.manifest.shards]
        if self.manifest.document.get("n_episodes") not in (None, sum(counts)):
            raise DataError(
                f"{self.place / MANIFEST}: n_episodes is not the sum of the shards' episode counts"
            )
        return counts, self.manifest.schema_version == "2"

    def verify(self, shard: int, path: Path) -> str:
        return str(self.manifest.shards[shard].md5)  # it was checked on arrival

    def to_verify(self) -> Iterable[tuple[int, Path]]:
        return ()

    def copy_index(self, name: str, to: Path, check: Callable[[Path], object]) -> None:
        self.place.download(name, to, check)

    def _cached_name(self, shard: int) -> str:
        return f"{self.manifest.shards[shard].md5}.parquet"

    def _size(self, shard: int) -> int:
        if shard not in self._known_sizes:
            if cache_limit() is None:
                return 0  # not worth a request; the claim counts the file once it is there
            with self._expecting(shard):
                self._known_sizes[shard] = self.place.size(self.manifest.shards[shard].file)
        return self._known_sizes[shard]

    @cached_property
    def _known_sizes(self) -> dict[int, int]:
        sizes = {}
        for number, shard in enumerate(self.manifest.shards):
            if shard.n_bytes is not None:
                sizes[number] = shard.n_bytes
                continue
            with suppress(OSError):
                cached = self.root / DERIVED / REMOTE / self._cached_name(number)
                sizes[number] = cached.stat().st_size
        return sizes

    def _fetch(self, shard: int, draft: Path) -> None:
        from dotime.format.shards import inspect_shard, verify_md5

        listed = self.manifest.shards[shard]
        try:
            with self._expecting(shard):
                self.place.download(listed.file, draft, lambda path: verify_md5(path, listed.md5))
            if inspect_shard(draft) != (listed.n_episodes, self.manifest.schema_version == "2"):
                raise DataError(f"{draft}: its episodes or columns do not match the manifest")
        except DataError as error:
            raise DataError(str(error).replace(str(draft), self.name(shard))) from None

    @contextmanager
    def _expecting(self, shard: int) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DownloadError(
                f"{self.name(shard)}: the manifest lists this shard, but it is missing. "
                "If the suite was replaced, open it again"
            ) from None


def shard_files(place: Place, manifest: Manifest, root: Path) -> ShardFiles:
    kind = RemoteShardFiles if place.is_remote else ShardFiles
    return kind(place, manifest, root)
