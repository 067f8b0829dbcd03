"""The cache of compiled code, by which a command starts faster the second time.

JAX keeps the cache. In releases 0.10.2 to 0.12.1 at least, it writes an entry in place, so a kill
or a full disk can leave one cut short. It never replaces an entry either, and would warn and
compile again in every later run. So we delete an entry that it cannot read, and it then stores
the code that it compiles. `test_a_cut_entry_of_the_cache_is_replaced` shows this.
"""

import glob
import re
from pathlib import Path

import jax
import platformdirs

# JAX's warning is the only sign of such an entry. It names the function, but not the file.
UNREADABLE_ENTRY = r"Error reading persistent compilation cache entry for '([^']+)'"


def use_cache() -> None:
    """Turns the cache on, unless the user has chosen a folder for it already."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = platformdirs.user_cache_path("smoothjax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))


def mend_cache(warning: str) -> bool:
    """If the warning is of an unreadable entry, deletes its function's. Says whether it did."""
    match = re.match(UNREADABLE_ENTRY, warning)
    if match is None:
        return False
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    try:
        entries = list(folder.glob(f"{glob.escape(match[1])}-*-cache"))
        for entry in entries:
            entry.unlink(missing_ok=True)  # Another shard's job may be doing the same.
    except OSError:
        return False
    return bool(entries)
