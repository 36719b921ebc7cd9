"""What our kernels share: launching them, and moving tiles of a matrix by pointers or by TMA."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a number or a block of them; or None for an optional pointer."""

HAS_DESCRIPTORS = find_spec("triton.tools.tensor_descriptor") is not None  # not in the Triton of torch 2.7
if HAS_DESCRIPTORS:
    from triton.tools.tensor_descriptor import TensorDescriptor


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, and how its inputs are loaded."""

    rows: int
    columns: int
    warps: int
    stages: int
    tma: int = 0  # 1 to load by TMA; a custom op takes a tile as a list of integers

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}w{self.warps}s{self.stages}{'t' if self.tma else ''}"


def offered(tiles: Sequence[Tile], generation: int, wide: bool) -> list[Tile]:
    """Return the tile sizes to autotune: the first two that this GPU supports, all if `wide`, or one with no GPU."""
    if 0 < generation < 8:  # before Ampere, Triton's matmuls use no tensor cores
        return []
    usable = [tile for tile in tiles if not tile.tma or (HAS_DESCRIPTORS and generation != 8)]
    return usable if wide else usable[: 2 if generation else 1]


def tiled(matrix: Tensor, rows: int, columns: int, tma: int) -> Any:
    """Return a TMA descriptor of `matrix` if `tma`, or else the matrix itself, for `load_tile` and `store_tile`."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if tma and matrix.numel() else matrix


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    """Launch a Triton kernel on `device`. Do nothing for an empty grid or the meta device."""
    if 0 in grid or device.type == "meta":
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*arguments, **constants)
    else:
        kernel[grid](*arguments, **constants)


# Triton has these two, but calling them from the host takes microseconds.
def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def with_dense_rows(x: Tensor) -> Tensor:
    """Return `x` with contiguous rows. The kernels take a row stride, so a slice of columns needs no copy."""
    return x if x.stride(1) == 1 else x.contiguous()


@triton.jit
def _addresses(
    matrix: Value,
    row: Value,
    column: Value,
    height: Value,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Value, Value]:
    """Return the pointers of the tile that starts at (`row`, `column`), and the mask of those inside the matrix."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = rows < height - row
    if WIDTH // COLUMNS * COLUMNS != WIDTH:
        inside = inside & (column + columns < WIDTH)
    # Only the corner needs 64 bits, which spares registers.
    return matrix + (tl.cast(row, tl.int64) * STRIDE + column) + (rows * STRIDE + columns), inside


@triton.jit
def load_tile(
    matrix: Value,
    row: Value,
    column: Value,
    height: Value,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> Value:
    """Load a tile of a [height, WIDTH] matrix, with zeros beyond its edges. `column` is a multiple of COLUMNS."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        at, inside = _addresses(matrix, row, column, height, WIDTH, STRIDE, ROWS, COLUMNS)
        tile = tl.load(at, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    matrix: Value,
    tile: Value,
    row: Value,
    column: Value,
    height: Value,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Store a tile at (`row`, `column`) of a [height, WIDTH] matrix, leaving out what lies beyond its edges."""
    if TMA:
        matrix.store([row, column], tile.to(matrix.dtype))
    else:
        at, inside = _addresses(matrix, row, column, height, WIDTH, STRIDE, tile.shape[0], tile.shape[1])
        tl.store(at, tile, inside)


@triton.jit
def corner(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Value, Value]:
    """Return the first row and column of this program's tile. Neighbours share rows, which then come from the cache."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLUMNS


@triton.jit
def add_bias(tile: Value, bias: Value, column: Value, WIDTH: tl.constexpr) -> Value:
    """Return `tile` plus the bias of its columns, which start at `column`."""
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    return tile + tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
