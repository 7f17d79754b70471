"""Zip archives, read by offset and laid out ahead of their contents."""

from __future__ import annotations

import io
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.allowance import INFLATED_BYTES, RECORDS
from fastconv.io.view import Checksum, File, Frame, Storage
from fastconv.limits import MAX_TENSORS

if TYPE_CHECKING:
    from zipfile import ZipInfo

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_WIDE = 0xFFFFFFFF  # In a 32-bit field: the value is in the zip64 extra field.
_VERSION, _DATE = 45, 0x21
_ALIGNMENT = 64
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _CRC_FOLLOWS, _UTF8_NAME = 1, 8, 0x800  # Flags of a record.
_LONGEST_ROW = 256  # Of the directory, on average.
_USUAL_EXTRA = 128
_CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class Deflated(Storage):
    """A compressed record, which must be inflated before it can be addressed."""

    file: File
    name: str
    offset: int
    stored_size: int
    size: int
    crc: int

    @property
    def scratch_size(self) -> int:
        return self.size

    def read(self, offset: int, size: int) -> bytes:
        whole = io.BytesIO()
        inflate(self, whole)
        return whole.getvalue()[offset : offset + size]

    def stored_in(self) -> File:
        return self.file

    def identity(self) -> tuple[object, ...]:
        return *self.file.identity(), self.offset


class ZipRecord(NamedTuple):
    storage: File | Deflated
    offset: int
    size: int
    name: str = ""
    crc: int = 0  # torch writes 0 when told not to compute it.

    def read(self) -> bytes:
        """Its bytes, checked against its CRC32 if one is recorded."""
        data = self.storage.read(self.offset, self.size)
        if self.crc not in (0, zlib.crc32(data)):
            raise damaged(self.storage.stored_in(), self.name)
        return data


@contextmanager
def opened_for_headers(file: File) -> Iterator[BinaryIO]:
    """Headers are small and far apart, so reading ahead of each would only fetch weights that are not wanted yet."""
    with file.path.open("rb", buffering=0) as stream:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield stream


class _Archive(io.RawIOBase):
    """The part of a stream that holds an archive, as a file of its own. It keeps `zipfile` within the limits."""

    def __init__(self, file: File, stream: BinaryIO, start: int, size: int) -> None:
        self._file, self._stream, self._start, self._size = file, stream, start, size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if not 0 <= position <= self._size:
            raise ValueError("a part lies outside it")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        if size <= _LONGEST_ROW * MAX_TENSORS:  # Only the directory is read in one large piece.
            self._stream.seek(self._start + self._position)
            data = self._stream.read(size)
            self._position += len(data)
            if data.count(b"PK\x01\x02") <= MAX_TENSORS:
                return data
        raise FastconvError(f"{self._file.path}: its directory lists more than the limit of {MAX_TENSORS:,} records.")


def read_directory(file: File, start: int, size: int) -> dict[str, ZipRecord]:
    """The records of the archive that lies in [start, start + size) of the file."""
    import zipfile  # Slow to import, and safetensors need none of it.

    with opened_for_headers(file) as stream:
        archive = _Archive(file, stream, start, size)
        try:
            with zipfile.ZipFile(archive) as directory:
                records = _records(file, start, archive, directory.infolist(), directory.start_dir)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise FastconvError(
                f"{file.path}: the zip archive is damaged or cut short ({error}). Copy or download it again."
            ) from None
    file.spend(RECORDS, len(records))
    file.spend(INFLATED_BYTES, sum(record.size for record in records.values()))
    return records


def _records(file: File, start: int, archive: _Archive, entries: list[ZipInfo], end: int) -> dict[str, ZipRecord]:
    """Not every CRC is checked, so nothing else would notice a record that points at another's bytes."""
    records = {}
    for entry in sorted(entries, key=lambda entry: entry.header_offset, reverse=True):
        name = entry.orig_filename.replace("\\", "/")  # Some Windows tools write backslashes.
        offset = _data_offset(archive, entry, end)
        if offset is None or offset + entry.compress_size > end or name in records:
            raise ValueError(f"at {name}")
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (_STORED, _DEFLATED):
            raise FastconvError(f"{file.path}: {name} is encrypted, or compressed in a way that torch cannot read.")
        if entry.compress_type == _DEFLATED:
            deflated = Deflated(file, name, start + offset, entry.compress_size, entry.file_size, entry.CRC)
            records[name] = ZipRecord(deflated, 0, entry.file_size)
        elif entry.file_size == entry.compress_size:
            records[name] = ZipRecord(file, start + offset, entry.file_size, name, entry.CRC)
            if entry.CRC:
                file.checksums[start + offset] = Checksum(name, entry.file_size, entry.CRC)
        else:
            raise ValueError(f"at {name}")
        end = entry.header_offset
    return records


def _data_offset(archive: _Archive, entry: ZipInfo, end: int) -> int | None:
    """Only the local header knows the padding before the data. None if it is broken, or is another record's."""
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    name_end = _LOCAL.size + len(name)
    room = max(end - entry.header_offset, 0)
    archive.seek(entry.header_offset)
    header = archive.read(min(name_end + _USUAL_EXTRA, room))
    magic, *_, name_length, extra_length = _LOCAL.unpack_from(header)
    if magic != b"PK\x03\x04" or header[_LOCAL.size : _LOCAL.size + name_length] != name:
        return None
    if extra_length <= _USUAL_EXTRA and not _is_whole(header[name_end : name_end + extra_length]):
        return None
    return entry.header_offset + name_end + int(extra_length)


def _is_whole(extra: bytes) -> bool:
    """Whether a local header's fields fit the length that it states, on which the data's offset rests."""
    at = 0
    while at + 4 <= len(extra):
        at += 4 + int.from_bytes(extra[at + 2 : at + 4], "little")
    return at <= len(extra) and not any(extra[at:])


def inflate(record: Deflated, output: BinaryIO) -> None:
    inflater, size, crc, left = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0, record.stored_size
    with record.file.absolute.open("rb") as stream:
        stream.seek(record.offset)
        while not inflater.eof and size <= record.size:
            if not (packed := inflater.unconsumed_tail):
                packed = stream.read(min(left, _CHUNK))
                left -= len(packed)
            try:
                data = inflater.decompress(packed, _CHUNK)
            except zlib.error:
                break
            if not packed and not data:
                break
            output.write(data)
            size, crc = size + len(data), zlib.crc32(data, crc)
    if size != record.size or record.crc not in (0, crc):
        raise damaged(record.file, record.name)


def failing_records(file: File, offsets: Sequence[int]) -> Iterator[int]:
    """Those of the stored records at these offsets that fail their CRC32. Deflated ones are checked as they inflate."""
    with file.path.open("rb", buffering=0) as stream:
        for offset in sorted(offsets):
            stream.seek(offset)
            stated, crc = file.checksums[offset], 0
            for done in range(0, stated.size, _CHUNK):
                crc = zlib.crc32(stream.read(min(_CHUNK, stated.size - done)), crc)
            if crc != stated.crc:
                yield offset


def damaged(file: File, name: str) -> FastconvError:
    return FastconvError(f"{file.path}: {name} is damaged: it fails its CRC32. Copy or download the file again.")


def without_last_crc(head: bytes) -> bytes:
    """An archive's bytes up to a record's data, with that record's checksum blanked."""
    at = head.rfind(b"PK\x03\x04") + 14
    return head[:at] + bytes(4) + head[at + 4 :]


def last_crc(head: bytes, stream: BinaryIO, end: int) -> int:
    """That record's checksum, without the archive's directory. torch puts it after the data, which reaches to `end`."""
    _, _, flags, _, _, _, crc, *_ = _LOCAL.unpack_from(head, head.rfind(b"PK\x03\x04"))
    if not flags & _CRC_FOLLOWS:
        return int(crc)
    stream.seek(end)
    return int.from_bytes(stream.read(8).removeprefix(b"PK\x07\x08")[:4], "little")


def frame_zip(entries: Sequence[tuple[str, bytes | int]]) -> Frame:
    """An uncompressed archive. An entry is a name and either its bytes or the size of a tensor to come."""
    places = []
    position = 0
    for name, content in entries:
        size = content if isinstance(content, int) else len(content)
        start = position + len(_local_header(name, size, 0, position))
        places.append((name, position, start, size))
        position = start + size

    def directory(crcs: Sequence[int]) -> bytes:
        rows = b"".join(_central_header(n, size, crc, at) for (n, at, _, size), crc in zip(places, crcs, strict=True))
        count, short_count = len(places), min(len(places), 0xFFFF)
        return (
            rows
            + _END64.pack(b"PK\x06\x06", _END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, len(rows), position)
            + _LOCATOR.pack(b"PK\x06\x07", 0, position + len(rows), 1)
            + _END.pack(b"PK\x05\x06", 0, 0, short_count, short_count, min(len(rows), _WIDE), min(position, _WIDE), 0)
        )

    def records(tensor_crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        remaining = iter(tensor_crcs)
        crcs = [next(remaining) if isinstance(content, int) else zlib.crc32(content) for _, content in entries]
        start, run = 0, bytearray()  # All that lies between two tensors is one write.
        for (name, at, data_at, size), (_, content), crc in zip(places, entries, crcs, strict=True):
            run += _local_header(name, size, crc, at)
            if isinstance(content, int):
                yield start, bytes(run)
                start, run = data_at + size, bytearray()
            else:
                run += content
        yield start, bytes(run + directory(crcs))

    rows_size = sum(_CENTRAL.size + len(name) + len(_zip64_field(size, size, at)) for name, at, _, size in places)
    directory_size = rows_size + _END64.size + _LOCATOR.size + _END.size
    offsets = [place[2] for place, (_, content) in zip(places, entries, strict=True) if isinstance(content, int)]
    return Frame(position + directory_size, offsets, records, needs_checksums=True)


def _zip64_field(*values: int) -> bytes:
    if max(values) < _WIDE:
        return b""
    wide = [value for value in values if value >= _WIDE]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)


@lru_cache(maxsize=16)  # The many small archives of a distributed checkpoint differ in one record.
def _local_header(name: str, size: int, crc: int, position: int) -> bytes:
    extra = _zip64_field(size, size)
    padding = -(position + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + padding.to_bytes(2, "little") + b"Z" * padding
    short = min(size, _WIDE)
    fields = _LOCAL.pack(b"PK\x03\x04", _VERSION, 0, 0, 0, _DATE, crc, short, short, len(name), len(extra))
    return fields + name.encode("ascii") + extra


@lru_cache(maxsize=16)
def _central_header(name: str, size: int, crc: int, position: int) -> bytes:
    extra, short = _zip64_field(size, size, position), min(size, _WIDE)
    lengths = (len(name), len(extra), 0)
    fields = (_VERSION, _VERSION, 0, 0, 0, _DATE, crc, short, short, *lengths, 0, 0, 0, min(position, _WIDE))
    return _CENTRAL.pack(b"PK\x01\x02", *fields) + name.encode("ascii") + extra
