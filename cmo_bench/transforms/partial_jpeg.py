"""Decode only the top rows of a JPEG.

Entropy decoding dominates the decode time. It is sequential, but a smaller height in the frame header makes the
decoder stop early.
"""

import struct
from typing import NamedTuple

FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
START_OF_SCAN = 0xDA
END_OF_IMAGE = b"\xff\xd9"
CONTEXT_ROWS = 16  # chroma is interpolated from the rows below


class JpegFrameHeader(NamedTuple):
    height: int
    width: int
    height_offset: int  # byte offset of the height field


def find_frame_header(content: bytes) -> JpegFrameHeader | None:
    """Return None unless `content` is a regular JPEG with an end marker, so that a full decode reports truncation."""
    offset = 2 if content.startswith(b"\xff\xd8") else len(content)
    while offset + 9 <= len(content):
        prefix, marker, length, _, height, width = struct.unpack_from(">BBHBHH", content, offset)
        if prefix != 0xFF or marker in (0xFF, START_OF_SCAN):
            break
        if marker in FRAME_MARKERS:
            return (
                JpegFrameHeader(height, width, offset + 5)
                if height and width and content.rfind(END_OF_IMAGE) > offset
                else None
            )
        offset += 2 + length
    return None


def truncate_jpeg_height(content: bytes, frame: JpegFrameHeader, row_count: int) -> bytes:
    """Return a JPEG whose first `row_count` rows decode identically to those of `content`."""
    height, view = min(row_count + CONTEXT_ROWS, frame.height), memoryview(content)
    return b"".join([view[: frame.height_offset], struct.pack(">H", height), view[frame.height_offset + 2 :]])
