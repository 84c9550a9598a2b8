import errno
import os
import signal
from pathlib import Path

import pytest

import dotime
from dotime.errors import UsageError
from dotime.files import atomic_file, new_files, path_of_file_url, remove_abandoned, staging_folder
from tests.support import run_python, snapshot


def by_atomic_file(path):
    with atomic_file(path) as draft:
        draft.write_text("new")


def by_new_files(path):
    with new_files(path.parent, overwrite=True) as staged:
        (staged / path.name).write_text("new")


@pytest.mark.parametrize("write", [by_atomic_file, by_new_files])
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_a_link_is_written_through(tmp_path, write, mode):
    (tmp_path / "far").mkdir()
    real, link = tmp_path / "far" / "real", tmp_path / "link"
    real.touch()
    real.chmod(mode)
    link.symlink_to(real)
    write(link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == mode
    assert snapshot(tmp_path) == {"link": b"new", "far/real": b"new"}


def test_the_draft_of_a_private_file_is_private(tmp_path):
    (tmp_path / "f").touch(0o600)
    with atomic_file(tmp_path / "f") as draft:
        draft.write_text("secret")
        assert draft.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("write", [by_atomic_file, by_new_files])
def test_only_a_regular_file_is_replaced(tmp_path, write):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(UsageError, match="is not a file"):
        write(tmp_path / "link")


def test_the_next_write_removes_dead_writers_drafts_and_no_live_ones(tmp_path):
    code = """
        import os, sys, pathlib
        from dotime.files import atomic_file, staging_folder
        path = pathlib.Path(sys.argv[1])
        with atomic_file(path) as draft, staging_folder(path):
            draft.write_text("half")
            os.kill(os.getpid(), 9)
    """
    with staging_folder(tmp_path / "live") as live:
        ours = set(tmp_path.iterdir())
        run_python(code, tmp_path / "f", status=-signal.SIGKILL)
        assert set(tmp_path.iterdir()) > ours
        by_atomic_file(tmp_path / "f")
        assert set(tmp_path.iterdir()) == ours | {tmp_path / "f"}
        assert remove_abandoned(tmp_path) == 0
        assert live.is_dir()


@pytest.mark.parametrize("failing", range(6))
def test_old_and_new_files_never_mix_and_an_error_restores_the_old(tmp_path, monkeypatch, failing):
    for name in "abc":
        (tmp_path / name).write_text("old")
    replace, seen = Path.replace, []

    def watched(source, target):
        seen.append({path.name: path.read_text() for path in tmp_path.glob("[abc]")})
        if len(seen) == failing + 1:
            raise OSError(errno.EIO, "failed")
        return replace(source, target)

    def write():
        with new_files(tmp_path, overwrite=True, last="b") as staged:
            for name in "abc":
                (staged / name).write_text("new")

    monkeypatch.setattr(Path, "replace", watched)
    with pytest.raises(OSError, match="failed"):
        write()
    for files in seen:  # what a kill at that moment would have left
        assert len(set(files.values())) <= 1
        assert "b" not in files or len(files) == 3
    assert snapshot(tmp_path) == dict.fromkeys("abc", b"old")


@pytest.mark.parametrize("host", ["", "localhost"])
def test_a_file_url_opens_its_folder(demo, tmp_path, host):
    folder = demo[:2].save(tmp_path / "a b#é").path
    assert dotime.open_suite(folder.as_uri().replace("file://", f"file://{host}")).path == folder


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_url_with_a_drive_is_read_as_on_windows(monkeypatch):
    windows = pytest.importorskip("nturl2path")  # what urllib uses there
    monkeypatch.setattr("urllib.request.url2pathname", windows.url2pathname)
    assert path_of_file_url("file:///C:/my%20data/s") == r"C:\my data\s"
