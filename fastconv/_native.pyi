from collections.abc import Callable, Sequence

_Axes = Sequence[tuple[int, int, int]]
_Region = tuple[int, int]  # Address and size.
_MemoryCopy = tuple[tuple[int, int], int, int, tuple[int, int], int, int, _Axes]

_Read = tuple[int, int, int, int, _Axes]
_Progress = Callable[[int], None] | None

cuda_architectures: str | None
elements: dict[str, int]
overflowed: int
nf4_values: bytes
nested_values: bytes

class CudaError(RuntimeError): ...

class Quantization:
    def __init__(
        self, scheme: str, *, keep_begin: int, keep_end: int, number: float, second: str | None, second_row: int
    ) -> None: ...

class QuantizeSteps:
    def __init__(
        self,
        quantization: Quantization,
        *,
        element: int,
        row: int,
        weights: _Region,
        results: Sequence[_Region],
        between: _Region,
    ) -> None: ...

class ScaleSummary:
    def __init__(self, numbers: _Region, /) -> None: ...
    @property
    def mean(self) -> float: ...
    @property
    def largest(self) -> float: ...

def levels() -> list[str]: ...
def cuda_devices() -> list[str]: ...
def copy_cpu(copies: Sequence[_MemoryCopy], level: str, threads: int, /) -> bool: ...
def copy_cuda(copies: Sequence[_MemoryCopy], device: int, stream: int, faults: int, /) -> None: ...
def quantize_cpu(steps: QuantizeSteps, level: str, threads: int, /) -> int: ...
def quantize_cuda(steps: QuantizeSteps, device: int, stream: int, faults: int, /) -> None: ...
def prefer_huge_pages(memory: tuple[int, int], /) -> None: ...

class MergeOperation:
    add: MergeOperation
    square: MergeOperation
    multiply: MergeOperation

class Job:
    def add_file(self, path: bytes, size: int, /) -> int: ...
    def add_memory(self, address: int, size: int, on_device: bool, /) -> int: ...
    def add_bytes(self, data: bytes, /) -> int: ...
    def add_gathered(self, element: int, rows: int, columns: int, reads: Sequence[_Read], /) -> int: ...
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
        reads: Sequence[_Read],
        quantization: Quantization | None,
        targets: Sequence[tuple[int, int]],
        /,
    ) -> None: ...

class Workers:
    def __init__(self, level: str, device: int, threads: int, max_memory: int, /) -> None: ...
    def release(self) -> None: ...
    def write(self, job: Job, checksums: bool, write_back: bool, progress: _Progress, /) -> list[int]: ...
    def summarize(self, job: Job, progress: _Progress, /) -> list[ScaleSummary]: ...
    def compare(self, job: Job, progress: _Progress, /) -> list[int]: ...
