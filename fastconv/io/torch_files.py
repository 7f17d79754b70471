"""What `torch.save` writes: the zip format, and for reading also the older flat one."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, BinaryIO

from fastconv.errors import FastconvError
from fastconv.io.allowance import STEPS, TENSOR_BYTES
from fastconv.io.dtypes import BY_STORAGE, BY_TORCH, UINT8, DType
from fastconv.io.pickle_reader import Global, Instance, Persistent, Pickle, kind_of, mapping_of, read_pickle
from fastconv.io.pickle_writer import Template, pickle_bytes
from fastconv.io.view import File, Frame, Shape, View, dense_strides, is_shape
from fastconv.io.zips import ZipRecord, frame_zip, read_directory
from fastconv.limits import MAX_PICKLE_BYTES

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_TYPED = Global("torch._utils", "_rebuild_tensor_v2")
_UNTYPED = Global("torch._utils", "_rebuild_tensor_v3")
_SUBCLASS = Global("torch._tensor", "_rebuild_from_type_v2")
_PARAMETERS = (Global("torch._utils", "_rebuild_parameter"), Global("torch._utils", "_rebuild_parameter_with_state"))
_PLAIN_CLASSES = (Global("torch", "Tensor"), Global("torch.nn.parameter", "Parameter"))
_UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
_ORDERED_DICT = Global("collections", "OrderedDict")
_USUAL_LEGACY_HEAD = 4 << 20


@dataclass(frozen=True)
class TorchFile:
    """The saved object as inert data, and the storages that its tensors refer to."""

    file: File
    root: Any
    storages: dict[str, ZipRecord]

    def views(self, weights: object) -> dict[str, View]:
        """The tensors of a flat state dict."""
        items = mapping_of(weights)
        if items is None or not all(isinstance(key, str) for key in items):
            raise FastconvError(
                f"{self.file.path}: expected a dict of named tensors, found {kind_of(weights)}. "
                "Save the model's state_dict() instead."
            )
        return {key: self.view(key, value) for key, value in items.items()}

    def view(self, key: str, value: object) -> View:
        def refuse(fault: str) -> FastconvError:
            return FastconvError(f"{self.file.path}: {key} {fault}")

        tensor = _unwrapped(value)
        if tensor is None:
            raise refuse(f"should be a dense tensor, but is a {kind_of(value)}. Save plain tensors.")
        if len(tensor.args) < 6 + (tensor.kind == _UNTYPED):
            raise refuse("is malformed. The file is damaged.")
        reference, offset, shape, strides, _, _, *rest = tensor.args
        name, dtype, _ = _storage_of(reference) or (None, None, 0)
        if tensor.kind == _UNTYPED:
            named = rest.pop(0)
            dtype = BY_TORCH.get(named.name) if isinstance(named, Global) else None
        if not (name in self.storages and is_shape(shape) and is_shape(strides) and is_shape([offset])):
            raise refuse("is malformed, or its data is missing. The file is damaged.")
        if dtype is None:
            raise refuse("has a dtype that fastconv does not support.")
        if rest and any((mapping_of(rest[0]) or {}).values()):
            raise refuse("is a negated or conjugated view. Call resolve_neg() and resolve_conj() before saving.")
        record = self.storages[name]
        reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False))
        if len(shape) != len(strides) or (prod(shape) and reach * dtype.size > record.size):
            raise refuse(f"reaches beyond its {record.size:,} bytes of data. The file is damaged.")
        self.file.spend(TENSOR_BYTES, prod(shape) * dtype.size)
        byte_strides = tuple(
            stride * dtype.size if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)
        )
        return View(record.storage, record.offset + offset * dtype.size, dtype, tuple(shape), byte_strides)


def _unwrapped(value: object) -> Instance | None:
    for _ in range(4):
        if not isinstance(value, Instance) or not value.args:
            break
        if value.kind in (_TYPED, _UNTYPED):
            return value
        if value.kind in _PARAMETERS:
            value = value.args[0]
        elif value.kind == _SUBCLASS and len(value.args) == 4 and value.args[1] in _PLAIN_CLASSES:
            value = Instance(value.args[0], value.args[2]) if isinstance(value.args[2], tuple) else None
    return None


def is_tensor(value: object) -> bool:
    return _unwrapped(value) is not None


def shape_of(value: Any) -> Shape:
    """A `torch.Size`, or a sequence of sizes. Raises TypeError for anything else."""
    sizes = value.args[0] if isinstance(value, Instance) and value.args else value
    if not is_shape(sizes):
        raise TypeError
    return tuple(sizes)


def _storage_of(reference: object) -> tuple[str, DType | None, int] | None:
    """The record's name, its dtype and its length in elements."""
    key = reference.key if isinstance(reference, Persistent) else None
    if not (isinstance(key, tuple) and len(key) >= 5 and isinstance(key[1], Global) and isinstance(key[2], str)):
        return None
    if not is_shape(key[4:5]) or any(extra is not None for extra in key[5:]):
        return None
    return key[2], UINT8 if key[1] == _UNTYPED_STORAGE else BY_STORAGE.get(key[1].name), key[4]


def read_torch_zip(file: File, start: int = 0, size: int | None = None) -> TorchFile:
    """`start` and `size` select an archive that is embedded in a larger file."""
    pickle, storages = open_torch_zip(file, start, size)
    parsed = read_pickle(pickle, file.path)
    file.spend(STEPS, parsed.steps)
    return TorchFile(file, parsed.value, storages)


def open_torch_zip(file: File, start: int = 0, size: int | None = None) -> tuple[bytes, dict[str, ZipRecord]]:
    """The pickle's bytes, and the storages."""
    records = read_directory(file, start, file.size if size is None else size)
    pickles = [name for name in records if name.count("/") == 1 and name.endswith("/data.pkl")]
    if len(pickles) != 1:
        raise FastconvError(f"{file.path}: this zip archive was not written by torch.save: it has no single data.pkl.")
    top = pickles[0].removesuffix("data.pkl")
    if f"{top}constants.pkl" in records:
        raise FastconvError(f"{file.path}: this is a TorchScript program. Save the model's state_dict() instead.")
    if (order := records.get(f"{top}byteorder")) and (order.size > 8 or order.read() != b"little"):
        raise _big_endian(file)
    if records[pickles[0]].size > MAX_PICKLE_BYTES:
        raise FastconvError(f"{file.path}: its pickle is larger than the limit of {MAX_PICKLE_BYTES:,} bytes.")
    data = f"{top}data/"
    storages = {name.removeprefix(data): record for name, record in records.items() if name.startswith(data)}
    return records[pickles[0]].read(), storages


def read_torch_legacy(file: File) -> TorchFile:
    damaged = FastconvError(f"{file.path}: the file is damaged or cut short. Copy or download it again.")
    with file.path.open("rb") as stream:
        _, _, system, saved, order = _leading_pickles(file, stream)
        if not (mapping_of(system.value) or {}).get("little_endian"):
            raise _big_endian(file)
        declared = {found[0]: found[1:] for found in map(_storage_of, saved.references) if found}
        if not isinstance(order.value, list):
            raise damaged
        storages = {}
        stream.seek(order.end)
        for name in order.value:
            dtype, count = declared.pop(name, (None, 0)) if isinstance(name, str) else (None, 0)
            if dtype is None or int.from_bytes(stream.read(8), "little") != count:
                raise damaged
            storages[name] = ZipRecord(file, stream.tell(), count * dtype.size)
            if stream.tell() + count * dtype.size > file.size:
                raise damaged
            stream.seek(count * dtype.size, io.SEEK_CUR)
    return TorchFile(file, saved.value, storages)


def _leading_pickles(file: File, stream: BinaryIO) -> list[Pickle]:
    """Nothing says where the five pickles end and the data begins, so more is read only if they need it."""
    data = stream.read(_USUAL_LEGACY_HEAD)
    pickles: list[Pickle] = []
    while len(pickles) < 5:
        try:
            pickles.append(read_pickle(data, file.path, pickles[-1].end if pickles else 0))
        except FastconvError:
            if not (more := stream.read(MAX_PICKLE_BYTES - len(data))):
                raise
            data += more
        else:
            file.spend(STEPS, pickles[-1].steps)
    return pickles


def _big_endian(file: File) -> FastconvError:
    return FastconvError(f"{file.path}: saved on a big-endian machine. Load and save it with torch on this one.")


def frame_torch(tensors: Sequence[tuple[DType, Shape]], root: Callable[[list[Instance]], object]) -> Frame:
    """`root` builds the saved object from stand-ins for the tensors. A stand-in may be used twice."""
    stand_ins = [Instance(_pickled_tensor(dtype, shape), (str(index),)) for index, (dtype, shape) in enumerate(tensors)]
    # No .format_version: with it, torch computes offsets for its own exact layout instead of reading them.
    return frame_zip(
        [
            ("archive/data.pkl", pickle_bytes(root(stand_ins))),
            ("archive/byteorder", b"little"),
            *((f"archive/data/{index}", prod(shape) * dtype.size) for index, (dtype, shape) in enumerate(tensors)),
            ("archive/version", b"3\n"),
        ]
    )


@lru_cache(maxsize=1024)
def _pickled_tensor(dtype: DType, shape: Shape) -> Template:
    """The name of its record is left open."""
    layout = (0, shape, dense_strides(shape), False, Instance(_ORDERED_DICT))
    if dtype.storage:
        storage = Persistent(("storage", Global("torch", dtype.storage), ..., "cpu", prod(shape)))
        return Template(Instance(_TYPED, (storage, *layout)))
    storage = Persistent(("storage", _UNTYPED_STORAGE, ..., "cpu", prod(shape) * dtype.size))
    return Template(Instance(_UNTYPED, (storage, *layout, Global("torch", dtype.torch))))
