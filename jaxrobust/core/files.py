"""Write files so that a crash leaves the old one or the new one, and never a part."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path to write to, which takes the place of ``path`` if the block succeeds."""
    final = Path(path).resolve()
    partial = final.with_name(f".partial-{secrets.token_hex(4)}{Path(path).suffix}")
    try:
        if final.exists():  # A private file stays private.
            partial.touch(0o600)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if final.exists():
            shutil.copymode(final, partial)
        partial.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
