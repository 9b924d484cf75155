"""The files of a logdir that have nothing to do with any run, such as a dataset. Looking at each would take seconds.

Once there are very many, they are remembered by name, and are neither opened nor checked for changes again.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from ddp_buckets_plugin.loading.cache import Cache, cache_key, pack
from ddp_buckets_plugin.loading.logdir.files import StoredFile, printable
from ddp_buckets_plugin.model.history_format import SUFFIX
from ddp_buckets_plugin.readers.traces.sniff import has_trace_name

#: This many are still watched, since a log that tells nothing today may end in a crash: logs first, then the newest.
_WATCHED = 2000
_LOG_SUFFIXES = (".log", ".out", ".err")
#: Data and weights, which are never opened.
_DATA = re.compile(
    r"\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|mp[34]|npy|npz|h5|parquet|arrow|safetensors|distcp)$", re.I
)


class Bystanders:
    def __init__(self, location: str, cache: Cache) -> None:
        self._cache, self._key = cache, cache_key("bystanders", location)
        #: By folder: their names, joined by slashes, which unpacks much faster than a list.
        self._known = cache.get(self._key, dict[str, str]) or {}
        self._skipped: dict[str, Collection[str]] = {}
        self._looked_at = 0
        self._is_quick = False
        #: Whether a quick scan has left out files that are not known yet.
        self.has_put_off = False

    def begin(self, is_quick: bool) -> None:
        """In a quick scan, a crowd of new files is put off, unless their folder has a trace."""
        self._skipped, self._looked_at, self._is_quick, self.has_put_off = {}, 0, is_quick, False

    def worth_a_look(self, folder: str, names: Collection[str]) -> Collection[str]:
        """``folder`` is a path below the logdir."""
        known = set(self._known.get(folder, "").split("/"))
        new = [name for name in names if name not in known and not _DATA.search(name)]
        telling = [name for name in new if name.endswith(SUFFIX) or (".json" in name and has_trace_name(name))]
        if telling and len(names) <= _WATCHED:
            return [name for name in names if not _DATA.search(name)]
        self._looked_at += len(new)
        if self._is_quick and self._looked_at > _WATCHED and len(new) > len(telling):
            new, self.has_put_off = telling, True
        elif len(new) < len(names):
            self._skipped[folder] = set(names).difference(new)
        return new

    def remember(self, unrelated: Iterable[StoredFile]) -> None:
        """Call after a scan, with the files that were looked at and belong to no run."""
        ordered = sorted(unrelated, key=lambda file: (file.name.endswith(_LOG_SUFFIXES), file.version), reverse=True)
        added: dict[str, list[str]] = defaultdict(list)
        for file in ordered[_WATCHED:]:
            folder, _, name = file.name.rpartition("/")
            added[folder].append(name)
        skipped_count = sum(map(len, self._skipped.values()))
        known_count = sum(names.count("/") + 1 for names in self._known.values())
        if not self.has_put_off and (
            added or (skipped_count != known_count and max(skipped_count, known_count) > _WATCHED)
        ):
            folders = self._skipped.keys() | added.keys()
            joined = ((folder, "/".join([*self._skipped.get(folder, ()), *added[folder]])) for folder in folders)
            self._known = {folder: printable(names) for folder, names in joined}
            self._cache.put(self._key, pack(self._known))
