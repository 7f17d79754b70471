"""torch's distributed checkpoints: a pickled `.metadata` index over files that are `torch.save` archives end to end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import DType
from fastconv.io.location import Location, for_each
from fastconv.io.pickle_reader import Global, Instance, kind_of, mapping_of, read_pickle
from fastconv.io.pickle_writer import Template, pickle_bytes
from fastconv.io.torch_files import TorchFile, frame_torch, read_torch_zip, shape_of
from fastconv.io.view import Checksum, File, Frame, Shape, View, read_whole, refuse_lfs_pointer
from fastconv.io.zips import last_crc, opened_for_headers, without_last_crc
from fastconv.limits import MAX_PICKLE_BYTES, MAX_PICKLE_STEPS, STORED_BYTES_PER_INDEX_STEP

INDEX = ".metadata"
_METADATA = "torch.distributed.checkpoint.metadata"
_ALIGNMENT = 64
_LONGEST_HEAD = 4096


class Item(NamedTuple):
    """Where one archive lies."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    start: Shape
    shape: Shape
    item: Item


class Chunked(NamedTuple):
    dtype: str  # As torch names it.
    shape: Shape
    chunks: list[Chunk]


class Index(NamedTuple):
    tensors: dict[str, Chunked]
    objects: dict[str, Item]
    nesting: Mapping[Any, Any]  # For each name, the tuple of keys that led to it in the saved dict. Unchecked.


def index_paths(folder: Location) -> list[Location]:
    """The index; or each rank's own, if they saved without talking to each other."""
    return [folder / INDEX] if (folder / INDEX).exists() else sorted(folder.glob(f"__*{INDEX}"))


def read_index(path: Location) -> Index:
    data = read_whole(path, MAX_PICKLE_BYTES, "a pickle")
    root = read_pickle(data, path, steps=_steps_for(path, len(data))).value
    try:
        return _parse_index(_state(root), len(data))
    except (KeyError, TypeError, IndexError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else "its structure is not that of a checkpoint's index"
        raise FastconvError(f"{path}: {reason}. Save or copy the checkpoint again.") from None


def _steps_for(index: Location, size: int) -> int:
    """A run on hundreds of ranks needs more than other pickles may take. The data beside it must justify that."""
    if size <= MAX_PICKLE_STEPS:
        return MAX_PICKLE_STEPS
    stored = sum(File.at(path).size for path in index.parent.glob("*.distcp"))
    return max(MAX_PICKLE_STEPS, stored // STORED_BYTES_PER_INDEX_STEP)


def _state(value: object) -> dict[Any, Any]:
    state = value.state if isinstance(value, Instance) else None
    return state if isinstance(state, dict) else _mapping(state)


def _mapping(value: object) -> dict[Any, Any]:
    if (found := mapping_of(value)) is None:
        raise TypeError
    return found


def _parse_index(root: dict[Any, Any], most_chunks: int) -> Index:
    """`most_chunks` stops an index whose tensors all refer to one long list."""
    items: dict[tuple[str, Shape | None], Item] = {}
    for key, value in _mapping(root["storage_data"]).items():
        fields, place = _state(key), _state(value)
        name, start = fields["fqn"], fields.get("offset")
        item = Item(place["relative_path"], *shape_of([place["offset"], place["length"]]))
        if not (isinstance(name, str) and isinstance(item.file, str)):
            raise TypeError
        if place.get("transform_descriptors"):
            raise ValueError(f"{name} is compressed, which is not supported")
        items[name, None if start is None else shape_of(start)] = item

    def item_at(name: str, start: Shape | None) -> Item:
        if (name, start) not in items:
            raise ValueError(f"no file is given for {name}" + (f" at {list(start)}" if start else ""))
        return items[name, start]

    # Objects may share an item. Chunks that did would be one tensor's bytes read as another's.
    spans = sorted(item for (_, start), item in items.items() if start is not None)
    if any(a.file == b.file and a.offset + a.length > b.offset for a, b in pairwise(spans)):
        raise ValueError("two chunks are given the same bytes")

    index = Index({}, {}, mapping_of(root.get("planner_data")) or {})
    for name, entry in _mapping(root["state_dict_metadata"]).items():
        if not isinstance(name, str):
            raise TypeError
        if kind_of(entry).endswith("BytesStorageMetadata"):
            index.objects[name] = item_at(name, None)
            continue
        fields = _state(entry)
        most_chunks -= len(fields["chunks"])
        if most_chunks < 0:
            raise ValueError("it lists more than the limit of one chunk for each of its bytes")
        boxes = [(shape_of(_state(chunk)["offsets"]), shape_of(_state(chunk)["sizes"])) for chunk in fields["chunks"]]
        chunks = [Chunk(start, shape, item_at(name, start)) for start, shape in boxes if prod(shape)]
        properties = getattr(fields["properties"], "state", None)
        dtype = properties[0] if isinstance(properties, tuple) else _mapping(properties)["dtype"]
        index.tensors[name] = Chunked(kind_of(dtype).removeprefix("torch."), shape_of(fields["size"]), chunks)
    return index


def read_item(file: File, item: Item) -> TorchFile:
    if item.offset + item.length > file.size:
        refuse_lfs_pointer(file.read(0, 64), file.path)
        raise FastconvError(f"{file.path}: it is shorter than {INDEX} says. Copy or download it again.")
    return read_torch_zip(file, item.offset, item.length)


class _Parsed(NamedTuple):
    head: bytes  # All of an archive before its data, without the data's checksum.
    view: View
    checksum: Checksum | None


def _views_in(file: File, chunks: Sequence[tuple[str, str, Chunk]]) -> dict[Item, View]:
    """Each chunk comes with its tensor's name and dtype.

    A model has thousands of chunks, but few shapes. An archive that begins like an earlier one is not parsed again.
    """
    views = {}
    parsed: dict[tuple[str, Shape, int], _Parsed] = {}
    with opened_for_headers(file) as stream:

        def head_of(item: Item, size: int) -> bytes:
            stream.seek(item.offset)
            return stream.read(size)

        # In the file's order, so that one read of a remote file serves a checksum and the head that follows it.
        for name, dtype, (start, shape, item) in sorted(chunks, key=lambda chunk: chunk[2].item):
            like = parsed.get((dtype, shape, item.length)) if item.offset + item.length <= file.size else None
            if like and without_last_crc(head := head_of(item, len(like.head))) == like.head:
                offset = item.offset + len(head)
                views[item] = like.view._replace(offset=offset)
                if like.checksum and (crc := last_crc(head, stream, offset + like.checksum.size)):
                    file.checksums[offset] = like.checksum._replace(crc=crc)
                continue
            archive = read_item(file, item)
            view = views[item] = archive.view(name, archive.root)
            if (view.dtype.torch, view.shape) != (dtype, shape):
                raise FastconvError(
                    f"{file.path}: the chunk of {name} at {list(start)} is {view.dtype.torch} {list(view.shape)}, "
                    f"but {INDEX} says {dtype} {list(shape)}. Check that the files belong together."
                )
            if view.storage is file and view.offset - item.offset <= _LONGEST_HEAD:
                head = without_last_crc(head_of(item, view.offset - item.offset))
                # Equal heads prove nothing unless the pickle comes before the data, as torch has it.
                if b"_rebuild_tensor" in head:
                    parsed[dtype, shape, item.length] = _Parsed(head, view, file.checksums.get(view.offset))
    return views


def check_volume(index: Location, name: str, tensor: Chunked) -> None:
    """Overlaps that add up to the right volume are left to the caller."""
    inside = all(
        len(start) == len(shape) == len(tensor.shape)
        and all(a + n <= size for a, n, size in zip(start, shape, tensor.shape, strict=True))
        for start, shape, _ in tensor.chunks
    )
    distinct = len({chunk.start for chunk in tensor.chunks}) == len(tensor.chunks)
    if not (inside and distinct) or sum(prod(chunk.shape) for chunk in tensor.chunks) != prod(tensor.shape):
        raise FastconvError(f"{index}: the chunks of {name} overlap or leave gaps. The checkpoint is incomplete.")


def read_chunks(tensors: Mapping[str, Chunked], files: Mapping[str, File]) -> dict[str, list[tuple[Shape, View]]]:
    """The first index and the view of each tensor's chunks. The caller checks that they cover it."""
    held: dict[Location, list[tuple[str, str, Chunk]]] = {}
    for name, tensor in tensors.items():
        for chunk in tensor.chunks:
            held.setdefault(files[chunk.item.file].path, []).append((name, tensor.dtype, chunk))
    by_path = {file.path: file for file in files.values()}
    views: dict[Item, View] = {}
    for found in for_each(lambda path: _views_in(by_path[path], held[path]), list(held)):
        views |= found
    return {name: [(chunk.start, views[chunk.item]) for chunk in tensor.chunks] for name, tensor in tensors.items()}


def frame_items(name: str, tensors: Iterable[tuple[DType, Shape]]) -> tuple[Frame, list[Item]]:
    """A file with an archive for each tensor."""
    archive = cache(lambda dtype, shape: frame_torch([(dtype, shape)], lambda stand_ins: stand_ins[0]))
    frames: list[Frame] = [archive(*tensor) for tensor in tensors]
    items, end = [], 0
    for frame in frames:
        items.append(Item(name, end + -end % _ALIGNMENT, frame.size))
        end = items[-1].offset + frame.size

    def records(crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        for frame, item, crc in zip(frames, items, crcs, strict=True):
            yield from ((item.offset + offset, data) for offset, data in frame.records([crc]))

    offsets = [item.offset + frame.offsets[0] for frame, item in zip(frames, items, strict=True)]
    return Frame(end, offsets, records, needs_checksums=True), items


def index_bytes(tensors: Mapping[str, Chunked], objects: Mapping[str, Item]) -> bytes:
    def new(kind: str, state: object, module: str = _METADATA) -> Instance:
        return Instance(Global(module, kind), state=state, called=False)

    def size(shape: object) -> Instance:
        return Instance(Global("torch", "Size"), (shape,))

    fields = {"relative_path": ..., "offset": ..., "length": ...}
    place = Template(new("_StorageInfo", fields, "torch.distributed.checkpoint.filesystem"))
    object_key = Template(new("MetadataIndex", {"fqn": ..., "index": None}))
    chunk_key = Template(new("MetadataIndex", {"fqn": ..., "offset": size(...), "index": ...}))
    box = Template(new("ChunkStorageMetadata", {"offsets": size(...), "sizes": size(...)}))
    strided = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    entries = dict.fromkeys(objects, Instance(Template(new("BytesStorageMetadata", None))))
    places = {Instance(object_key, (name,)): Instance(place, item) for name, item in objects.items()}
    for name, (dtype, shape, chunks) in tensors.items():
        properties = new("TensorProperties", (Global("torch", dtype), strided, False, contiguous, False))
        boxes = [Instance(box, (chunk.start, chunk.shape)) for chunk in chunks]
        entries[name] = new("TensorStorageMetadata", {"properties": properties, "size": size(shape), "chunks": boxes})
        for number, chunk in enumerate(chunks):
            places[Instance(chunk_key, (name, chunk.start, number))] = Instance(place, chunk.item)
    return pickle_bytes(new("Metadata", {"state_dict_metadata": entries, "storage_data": places}))
