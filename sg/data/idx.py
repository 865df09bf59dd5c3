"""The IDX format of MNIST: a magic number, big-endian sizes, then unsigned bytes."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from sg.data.files import md5, open_bytes
from sg.errors import UsageError

MAX_IDX_BYTES = 2**30


def read_idx(path: Path, dimensions: int) -> tuple[Tensor, str]:
    """The array in a plain or gzipped file, and the MD5 of the unpacked file."""
    header_size = 4 + 4 * dimensions
    with open_bytes(path) as file:
        header = file.read(header_size)
        if len(header) < header_size:
            raise UsageError(f"{path} is truncated: it ends inside its header.")
        if header[:4] != bytes([0, 0, 8, dimensions]):
            raise UsageError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        size = math.prod(shape)
        if not 0 < size <= MAX_IDX_BYTES:
            raise UsageError(
                f"The header of {path} claims {size:,} bytes. "
                f"An IDX file must hold data, and the limit is {MAX_IDX_BYTES // 2**30} GiB."
            )
        contents = bytearray(header) + file.read(size + 1)
    if len(contents) != header_size + size:
        fault = "truncated" if len(contents) < header_size + size else "too long"
        raise UsageError(f"{path} is {fault}: its header promises {size:,} bytes of data.")
    return torch.frombuffer(contents, dtype=torch.uint8, offset=header_size).view(shape), md5(contents)
