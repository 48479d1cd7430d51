"""Temporary folders that the next start removes, if their processes were killed.

A folder is in use for as long as any process locks its mark. The system ends a lock with its
process, and containers that share a folder see each other's locks, but not each other's pids.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

MARK = ".rollgraph-temporary"

_locks: dict[Path, int] = {}


def folder(prefix: str, root: str | None = None) -> Path:
    """A new folder, which its maker should still remove when it has done."""
    for swept in {root or tempfile.gettempdir(), tempfile.gettempdir()}:
        sweep(Path(swept))
    made = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
    # The mark gets its name only once it is locked, or another process could sweep the folder.
    (draft := made / f"{MARK}.draft").touch()
    _lock(made, draft)
    draft.rename(made / MARK)
    return made


def hold(made: Path) -> None:
    """Keep another process's folder for as long as this one lives."""
    _lock(made, made / MARK)


def sweep(root: Path) -> None:
    """Remove this user's folders that no process holds. Those without the mark are not ours."""
    for gone in [made for made in list(_locks) if not made.exists()]:
        with contextlib.suppress(KeyError):  # Another thread has come first.
            os.close(_locks.pop(gone))
    for entry in root.iterdir():
        with contextlib.suppress(OSError):
            if entry.lstat().st_uid == os.getuid():
                with (entry / MARK).open("r+") as mark:
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(entry)  # It refuses a link.


def _lock(made: Path, mark: Path) -> None:
    _locks[made] = descriptor = os.open(mark, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
