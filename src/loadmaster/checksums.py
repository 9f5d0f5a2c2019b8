"""The checksum by which a checkpoint or a cached file shows that it is whole."""

import zlib
from pathlib import Path

_READ_BYTES = 2**22

Checksum = tuple[int, int]  # A file's size and its CRC-32.


def checksum_of(path: Path) -> Checksum:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
        return file.tell(), crc
