from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from fastconv.descriptors import AddressRange, Lender, MemoryCopy, Place, Read

_Progress = Callable[[int], None] | None
_Any = TypeVar("_Any")
_Fields = ParamSpec("_Fields")
_Tuple = TypeVar("_Tuple", bound=tuple[object, ...])

cuda_architectures: str | None
elements: dict[str, int]
schemes: dict[str, tuple[int, int]]  # The rows and columns of a unit. No columns: a whole row.
codes: dict[str, tuple[int, int, int, int]]  # The rows, columns and bytes of a cell, and the entries of a table.
overflowed: int
nf4_values: bytes
nested_values: bytes

class CudaError(RuntimeError): ...
class NoThread(Exception): ...
class ShortFile(Exception): ...  # Its argument is the path, as bytes.
class ReplacedFile(Exception): ...  # Likewise.
class BadValue(Exception): ...  # Its arguments are the tensor's index and the fault bits.

class Quantization:
    def __init__(
        self,
        scheme: str,
        *,
        keep_begin: int,
        keep_end: int,
        number: float,
        second: str | None,
        second_row: int,
        importance: tuple[int, Sequence[float], int] | None = None,  # Sums, counts, and the rows that each serves.
    ) -> None: ...
    def sizes(self, element: int, count: int, row: int, /) -> list[int]: ...  # Of its results, in bytes.

class QuantizeSteps:
    def __init__(
        self,
        quantization: Quantization,
        *,
        element: int,
        row: int,
        weights: AddressRange,
        results: Sequence[AddressRange],
        between: AddressRange,
    ) -> None: ...

class ScaleSummary:
    def __init__(self, numbers: AddressRange, /) -> None: ...
    @property
    def mean(self) -> float: ...
    @property
    def largest(self) -> float: ...

# A named tuple that the cycle collector ignores. Give every field, and none that can lead back to the tuple.
def acyclic(kind: Callable[_Fields, _Tuple], /, *fields: _Fields.args, **_: _Fields.kwargs) -> _Tuple: ...
def untracked(made: _Any, /) -> _Any: ...  # The same for a dict, or an instance of a plain class.
def copy_bytes(target: memoryview, source: memoryview, /) -> None: ...  # Without the GIL.

# A sound and ordinary safetensors header's views, and its metadata as JSON. None for any other header.
def scan_header(
    text: bytes,
    form_of: Callable[..., tuple[object, object, object, int] | None],
    view: type[_Tuple],
    file: object,
    *,
    start: int,
    size: int,
    most_tensors: int,
) -> tuple[dict[str, _Tuple], bytes] | None: ...
def levels() -> list[str]: ...
def cuda_devices() -> list[str]: ...
def cuda_versions() -> tuple[int, int]: ...  # Of the runtime and of the driver.
def why_no_kernels(device: int, /) -> str | None: ...
def copy_cpu(copies: Sequence[MemoryCopy], level: str, threads: int, /) -> bool: ...
def copy_cuda(copies: Sequence[MemoryCopy], device: int, stream: int, faults: int, /) -> None: ...
def quantize_cpu(steps: QuantizeSteps, level: str, threads: int, /) -> int: ...
def quantize_cuda(steps: QuantizeSteps, device: int, stream: int, faults: int, /) -> None: ...
def prefer_huge_pages(memory: AddressRange, /) -> None: ...

class MergeOperation:
    add: MergeOperation
    square: MergeOperation
    multiply: MergeOperation

class Checksums:
    """Sums up what jobs read of one file. A record is an offset, a size and a CRC32."""

    def __init__(self, records: Sequence[tuple[int, int, int]], *, accelerated: bool) -> None: ...
    def add(self, offset: int, data: bytes, /) -> None: ...
    def small_gaps(self) -> list[tuple[int, int]]: ...  # Offsets and sizes, in records that were nearly read whole.
    def failures(self) -> list[int]: ...  # The offsets of damaged records.

class WhenCold:
    """How to read a large file that is not in the page cache: see csrc/host/source_file.h."""

    as_needed: WhenCold
    direct: WhenCold
    into_cache: WhenCold

class Job:
    """Each `add_` but the last returns the number of a new buffer."""

    def add_source(
        self,
        path: bytes,
        size: int,
        *,
        device: int,
        inode: int,
        when_cold: WhenCold,
        checksums: Checksums | None = None,
    ) -> int: ...
    def add_remote(
        self,
        read: Callable[[list[tuple[int, memoryview, int | None]]], None],
        size: int,
        *,
        gap: int,
        request: int = 0,
        in_flight: int = 0,
        longest: int = 0,
        checksums: Checksums | None = None,
    ) -> int:
        """Worker threads call `read` with offsets, and views that it must fill before it returns.

        gap: The most unwanted bytes that are worth reading to save a range.
        request: About how many bytes each call should fetch, ahead of need. With 0, ranges are read as needed.
        in_flight: How many calls should be under way at once. `max_memory` may allow fewer, and smaller ones.
        longest: About how many bytes may share a request over several calls. Each of their ranges, which come in
            order, has the end of the last as its third item. Any other range has None there.
        """

    def add_file(self, path: bytes, size: int, /) -> int: ...
    def add_writer(self, write: Callable[[int, memoryview], None], size: int, /) -> int: ...
    def add_memory(self, address: int, size: int, on_device: bool, /) -> int: ...
    def add_bytes(self, data: bytes, /) -> int: ...
    def add_gathered(self, element: int, rows: int, columns: int, reads: Sequence[Read], /) -> int: ...
    def add_dequantized(
        self,
        *,
        element: int,
        rows: int,
        columns: int,
        code: str,
        codes: int,
        scales: int | None,
        zeros: int | None,
        groups: int | None,
        table: int | None,
        block_rows: int,
        block_columns: int,
        zero: float,
        divides: bool,
        factor: float,
        offset: float,
    ) -> int: ...
    def add_merged(
        self, element: int, base: int, b: int, a: int, scale: float, operation: MergeOperation, /
    ) -> int: ...
    def add_tensor(
        self,
        element: int,
        count: int,
        row: int,
        reads: Sequence[Read],
        quantization: Quantization | None,
        targets: Sequence[Place],
        /,
    ) -> None: ...

class Workers:
    def __init__(self, *, level: str, device: int, threads: int, max_memory: int, lender: Lender | None) -> None: ...
    def release(self) -> None: ...
    def write(self, job: Job, checksums: bool, write_back: bool, progress: _Progress, /) -> list[int]: ...
    def summarize(self, job: Job, progress: _Progress, /) -> list[ScaleSummary]: ...
    def compare(self, job: Job, progress: _Progress, /) -> list[int]: ...
