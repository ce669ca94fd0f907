"""Parquet files of encoded images and labels, as Hugging Face stores a data set."""

import json
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ompcli.core.errors import InputError, first_line, needing
from ompcli.data.columns import (
    IMAGE,
    SPLIT,
    class_name,
    find_column,
    label_column,
    rows_of_part,
)
from ompcli.data.listing import ImageFile, Listing, choose_split, mentioned_split
from ompcli.data.spool import scratch_file

PARQUET_SUFFIXES = (".parquet", ".pq")
_ROWS_AT_ONCE = 64
_NO_LABEL = (None, -1, "")
"""Hugging Face gives -1 to the images of a test set whose labels are secret."""


def list_parquet(root: Path, files: Sequence[Path], part: str) -> Listing:
    """Return a part's images from one file, or from the shards in a folder."""
    kinds = {file: _kind(file.relative_to(root)) if root.is_dir() else None for file in files}
    kind, is_split = choose_split(set(kinds.values()), part)
    cache = _ImageCache()
    shards = [_Shard(file, cache) for file in files if kinds[file] == kind]
    if not shards:
        raise InputError(f"{root} has no {part} images: give one of its files as --data")
    if len(homes := sorted({shard.file.parent for shard in shards})) > 1:
        raise InputError(f"{root} holds several sets, as {homes[0]} and {homes[1]}: give one")
    images = [image for shard in shards for image in shard.images()]
    names = [name for shard in shards for name in shard.labels()]
    if not images:
        raise InputError(f"{root} has no rows: give a file with images")
    if kind == "test" and not any(names) and "val" in kinds.values():
        return list_parquet(root, [file for file in files if kinds[file] != "test"], part)
    splits = [split for shard in shards for split in shard.splits()]
    rows, has_column = rows_of_part(splits, part, root)
    kept = [row for row in rows if names[row]] or rows
    return Listing(
        [images[row] for row in kept],
        [names[row] for row in kept] if names[kept[0]] else None,
        is_split or has_column,
        {"have no label": len(rows) - len(kept)} if len(kept) < len(rows) else {},
        other_names=set(names) - {""},
        class_order=shards[0].classes,
    )


def _kind(file: Path) -> str | None:
    return next(filter(None, map(mentioned_split, reversed(file.parts))), None)


class _ImageCache:
    """Parquet is read a row group at a time. Those in use go to disk, where any row can be read."""

    def __init__(self) -> None:
        self.file, self.lock = scratch_file(), threading.Lock()
        weakref.finalize(self, self.file.close)


class _Shard:
    def __init__(self, file: Path, cache: _ImageCache) -> None:
        self.file, self._cache = file, cache
        with self._opened() as source:
            schema, groups = source.schema_arrow, range(source.num_row_groups)
            self._starts = np.cumsum([0, *(source.metadata.row_group(n).num_rows for n in groups)])
        self._count = int(self._starts[-1])
        self._spans = np.full((self._count, 2), -1)
        """Each image's place and size in the cache."""
        self._bytes, self._paths, image = _image_columns(schema, file)
        label = label_column(schema.names, image, file)
        split = find_column(schema.names, SPLIT)
        self._label, self._split = (None if n is None else schema.names[n] for n in (label, split))
        facts = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        feature = facts.get("info", {}).get("features", {}).get(self._label)
        self.classes = tuple(feature.get("names", ())) if isinstance(feature, dict) else ()

    def images(self) -> list[ImageFile]:
        paths = self._column(self._paths)
        if self._bytes is None:
            return [self.file.parent / str(path) for path in paths]
        return [_Cell(self, row, path) for row, path in enumerate(paths)]

    def labels(self) -> list[str]:
        """Return each row's class, or "" where it has none."""
        values = self._column(self._label)
        if any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{self.file} has lists in '{self._label}': give each image one label")
        names: dict[object, str] = dict(enumerate(self.classes)) | dict.fromkeys(_NO_LABEL, "")
        names |= {value: class_name(value) for value in set(values) - names.keys()}
        return [names[value] for value in values]

    def splits(self) -> list[str]:
        return [str(value or "") for value in self._column(self._split)]

    def read(self, row: int) -> bytes:
        with self._cache.lock:
            if self._spans[row, 0] < 0:
                self._copy(int(self._starts.searchsorted(row, "right")) - 1)
            start, size = self._spans[row].tolist()
            self._cache.file.seek(start)
            return self._cache.file.read(size)

    def _copy(self, group: int) -> None:
        row, cache = self._starts[group], self._cache.file
        end = cache.seek(0, 2)
        with self._opened() as source:
            for batch in source.iter_batches(_ROWS_AT_ONCE, [group], [self._bytes], False):
                contents = [content or b"" for content in _values(batch.column(0))]
                sizes = np.array([len(content) for content in contents])
                self._spans[row : row + len(sizes)] = np.c_[end + sizes.cumsum() - sizes, sizes]
                end += cache.write(b"".join(contents))
                row += len(sizes)

    def _column(self, name: str | None) -> list[Any]:
        if name is None:
            return [None] * self._count
        with self._opened() as source:
            batches = source.iter_batches(2**13, columns=[name], use_threads=False)
            return [value for batch in batches for value in _values(batch.column(0))]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow = needing("pyarrow", "parquet")
        reader = needing("pyarrow.parquet", "parquet").ParquetFile
        try:
            # With a buffer, a page is read at a time, and not a row group's whole column.
            with reader(self.file, buffer_size=2**20, pre_buffer=False) as source:
                yield source
        except (arrow.ArrowException, OSError) as error:
            raise InputError(
                f"cannot read {self.file} ({first_line(error)}): download or save it again"
            ) from None


@dataclass(frozen=True, slots=True)
class _Cell:
    shard: _Shard
    row: int
    path: str | None

    def read_bytes(self) -> bytes:
        # In place of the content, a row may have only the path of a file.
        content = self.shard.read(self.row)
        return content or (self.shard.file.parent / str(self)).read_bytes()

    def __str__(self) -> str:
        return self.path or f"{self.shard.file.name}#{self.row}"


def _values(column: Any) -> list[Any]:
    """Return a column's values, or those of the one field that was read of it."""
    is_struct = needing("pyarrow", "parquet").types.is_struct(column.type)
    return (column.flatten()[0] if is_struct else column).to_pylist()


def _image_columns(schema: Any, file: Path) -> tuple[str | None, str | None, int]:
    """Return the column of the images' bytes, that of their names, and the place of the first."""
    kinds = {field.name: str(field.type).removeprefix("large_") for field in schema}
    texts = [name for name, kind in kinds.items() if kind == "string"]
    held = [name for name, kind in kinds.items() if kind == "binary" or "bytes: " in kind]
    named = find_column(texts, IMAGE)
    paths = None if named is None else texts[named]
    if held:
        name = held[find_column(held, IMAGE) or 0]
        content = name if kinds[name] == "binary" else f"{name}.bytes"
        own = f"{name}.path" if "path: " in kinds[name] else None
        return content, paths if paths and not own else own, schema.names.index(name)
    if paths is None:
        raise InputError(
            f"{file} has no column of encoded images among {', '.join(schema.names[:6])}: store "
            "each as the bytes of a PNG or JPEG file, or save the pixels with numpy.save"
        )
    return None, paths, schema.names.index(paths)
