"""Group resized, recompressed and slightly shifted copies of an image.

A signature is a small YCbCr thumbnail. A k-d tree over the thumbnails' lowest frequencies gives a few candidates per
image. Cross-correlation aligns each candidate pair, which is linked if detail, shape, background and color all agree.
That test depends on the pair alone. Other images matter only if they displace a copy from the candidates.
"""

import numpy as np
import scipy  # loads each submodule on first use, so a benchmark run does not pay for them
from numpy.typing import NDArray
from PIL import Image

LUMA_SIZE = 30
CHROMA_SIZE = 8
SIGNATURE_BYTES = LUMA_SIZE**2 + 2 * CHROMA_SIZE**2 + 1  # the last byte is 1 for an image without detail
DECODE_SIZE = 64

NEIGHBOR_COUNT = 12
SEARCH_ROUNDS = 3
BATCH_SIZE = 1024
MAX_FREQUENCY = 9  # in cycles per side: finer detail does not survive a subpixel shift or a small crop
MAX_SHIFT = 3  # in thumbnail pixels
TINY_SIZE = 16  # smaller images, such as 8 x 8 digits, link only if practically identical: they have too little detail

MIN_DETAIL_CORRELATION = 0.6
MAX_MISMATCHED_AREA = 0.2  # as a fraction of the image
MAX_RESIDUAL = 0.27  # relative to the gradient, so in thumbnail pixels

# In 8-bit levels:
MAX_BRIGHTNESS_DIFFERENCE = 40
MAX_CHROMA_DIFFERENCE = 8
MAX_IDENTICAL_DIFFERENCE = 0.5
MIN_CONTRAST = 2
CONTRAST_FLOOR = 1
GRADIENT_FLOOR = 0.15

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.int64]


def compute_signature(image: Image.Image) -> bytes:
    """Return SIGNATURE_BYTES bytes for an upright image of mode "RGB", or of mode "F" with any value range."""
    thumbnail = image.resize((LUMA_SIZE, LUMA_SIZE), Image.Resampling.BILINEAR, reducing_gap=3)
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(thumbnail), posinf=0, neginf=0).astype(np.float64)
        if np.ptp(values) == 0:  # stretching would give every constant image the same signature
            return bytes(LUMA_SIZE**2) + values[0, 0].tobytes() * (2 * CHROMA_SIZE**2 // 8) + b"\1"
        thumbnail = Image.fromarray(np.rint(255 * (values - values.min()) / np.ptp(values)).astype(np.uint8))
    luma, *chroma = thumbnail.convert("YCbCr").split()
    planes = [luma, *(plane.resize((CHROMA_SIZE, CHROMA_SIZE), Image.Resampling.BILINEAR) for plane in chroma)]
    return b"".join(plane.tobytes() for plane in planes) + bytes([max(image.size) < TINY_SIZE])


def group_near_duplicates(signatures: NDArray[np.uint8]) -> IndexArray:
    """Return a group index for each row of `signatures`, [N, SIGNATURE_BYTES]. Input order does not affect it."""
    if len(signatures) == 0:
        return np.zeros(0, np.int64)
    rows = np.ascontiguousarray(signatures).view(f"V{SIGNATURE_BYTES}").ravel()
    unique_rows, unique_indices = np.unique(rows, return_inverse=True)  # sorted, so ties break the same in any order
    features = _SignatureFeatures(unique_rows.view(np.uint8).reshape(-1, SIGNATURE_BYTES))
    groups = searched_indices = query_indices = np.arange(len(unique_rows))
    for _ in range(SEARCH_ROUNDS):
        for neighbors in _find_neighbors(features.descriptors, searched_indices, query_indices).T:
            # Skipping pairs that are already connected changes no group, and saves most of the work on many copies.
            is_unconnected = groups[query_indices] != groups[neighbors]
            first, second = np.sort([query_indices[is_unconnected], neighbors[is_unconnected]], axis=0)
            is_linked = np.zeros(len(first), bool)
            for batch in _slice_batches(len(first)):
                is_linked[batch] = features.verify_pairs(first[batch], second[batch])
            groups = _merge_groups(groups, first[is_linked], second[is_linked])
        # Close copies can fill one another's candidate lists, so search again with one image per group.
        _, searched_indices, group_sizes = np.unique(groups, return_index=True, return_counts=True)
        query_indices = searched_indices[group_sizes > 1]
    return groups[unique_indices].astype(np.int64)


def _slice_batches(count: int) -> list[slice]:
    return [slice(start, start + BATCH_SIZE) for start in range(0, count, BATCH_SIZE)]


def _merge_groups(groups: IndexArray, first: IndexArray, second: IndexArray) -> IndexArray:
    edges = scipy.sparse.coo_matrix((np.ones(len(first), bool), (groups[first], groups[second])), (len(groups),) * 2)
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1][groups]


def _find_neighbors(descriptors: FloatArray, searched_indices: IndexArray, query_indices: IndexArray) -> IndexArray:
    """Return a row for each of `query_indices`: its approximate nearest neighbors in `searched_indices`."""
    # The tree scans equal points linearly, so a fixed jitter separates them.
    points = descriptors + np.random.default_rng(0).uniform(0, 1e-6, descriptors.shape)
    ranks = range(1, min(NEIGHBOR_COUNT + 1, len(searched_indices)) + 1)
    tree = scipy.spatial.KDTree(points[searched_indices], leafsize=32)
    return searched_indices[tree.query(points[query_indices], list(ranks), eps=2)[1]]


class _SignatureFeatures:
    """Per-signature arrays for the neighbor search and the pair verification."""

    def __init__(self, signatures: NDArray[np.uint8]) -> None:
        self.luma = signatures[:, : LUMA_SIZE**2].reshape(-1, LUMA_SIZE, LUMA_SIZE)
        self.chroma = signatures[:, LUMA_SIZE**2 : -1].reshape(-1, 2, CHROMA_SIZE, CHROMA_SIZE)
        batches = _slice_batches(len(signatures))
        self.brightness = self.luma.mean((1, 2), dtype=np.float32)
        contrast = np.concatenate([self.luma[batch].std((1, 2), dtype=np.float32) for batch in batches])
        self.has_detail = (contrast >= MIN_CONTRAST) & (signatures[:, -1] == 0)
        self.descriptors = np.concatenate(
            [_compute_descriptors(self.luma[batch], self.chroma[batch]) for batch in batches]
        )
        self.spectra = np.concatenate([_compute_detail_spectra(self.luma[batch]) for batch in batches])

    def verify_pairs(self, first: IndexArray, second: IndexArray) -> NDArray[np.bool_]:
        """Return whether each pair is practically identical, or has the same content after a small shift."""
        brightness_difference = abs(self.brightness[first] - self.brightness[second])
        chroma_difference = _compute_rms_difference(self.chroma[first], self.chroma[second])
        is_linked = np.maximum(brightness_difference, chroma_difference) <= MAX_IDENTICAL_DIFFERENCE
        luma_difference = _compute_rms_difference(self.luma[first[is_linked]], self.luma[second[is_linked]])
        is_linked[is_linked] = luma_difference <= MAX_IDENTICAL_DIFFERENCE

        is_similar = ~is_linked & self.has_detail[first] & self.has_detail[second]
        is_similar &= brightness_difference <= MAX_BRIGHTNESS_DIFFERENCE
        first, second = first[is_similar], second[is_similar]
        cross_spectra = self.spectra[first] * self.spectra[second].conj()
        correlations = cross_spectra.view(np.float32) @ _SHIFT_BASIS
        is_correlated = correlations.max(1) >= MIN_DETAIL_CORRELATION
        is_similar[is_similar] = is_correlated
        first, second, shifts = (
            first[is_correlated],
            second[is_correlated],
            _SHIFTS[correlations[is_correlated].argmax(1)],
        )

        luma = [images[:, 0] for images in _align_images(self.luma[first, None], self.luma[second, None], shifts)]
        chroma = _align_images(self.chroma[first], self.chroma[second], shifts * (CHROMA_SIZE / LUMA_SIZE))
        is_linked[is_similar] = (
            (_compute_residuals(*luma) <= MAX_RESIDUAL)
            & (_compute_mismatched_areas(*luma) <= MAX_MISMATCHED_AREA)
            & (_compute_rms_difference(*chroma) <= MAX_CHROMA_DIFFERENCE)
        )
        return is_linked


def _align_images(
    first: NDArray[np.uint8], second: NDArray[np.uint8], shifts: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Resample pairs of [N, C, S, S] images on their overlap, excluding a border, with a Gaussian kernel."""
    size = first.shape[-1]
    pixels = np.arange(size, dtype=np.float32)
    margins = abs(shifts[:, :, None]) / 2 + size / 15
    centers = margins + (size - 1 - 2 * margins) * np.linspace(0, 1, size * 4 // 5, dtype=np.float32)
    aligned = []
    for images, sign in ((first, 1), (second, -1)):
        distances = (centers + sign * shifts[:, :, None] / 2)[..., None] - pixels
        kernels = np.exp(-np.minimum(distances**2 / 2, 20))  # the limit avoids slow denormal numbers
        kernels /= kernels.sum(-1, keepdims=True)
        aligned.append(kernels[:, :1] @ images.astype(np.float32) @ kernels[:, 1:].swapaxes(2, 3))
    return aligned[0], aligned[1]


def _compute_residuals(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the RMS difference that gain, offset, shift and scale do not explain, divided by the RMS gradient.

    This is one Lucas-Kanade step. It rejects similar shapes, such as two shirts or two handwritten digits.
    """
    first, second = _normalize_images(first), _normalize_images(second)
    size = first.shape[-1]
    row_gradients, column_gradients = np.gradient((first + second) / 2, axis=(1, 2))
    ramp = np.linspace(-1, 1, size, dtype=np.float32)
    terms = [row_gradients, column_gradients, row_gradients * ramp[:, None], column_gradients * ramp]
    terms += [first + second, np.ones_like(first), first - second]
    design_matrix = np.stack(terms, 1).reshape(len(first), len(terms), size**2)
    gram_matrix = design_matrix @ design_matrix.swapaxes(1, 2) + 1e-3 * np.eye(len(terms))
    squared_residuals = 1 / np.linalg.inv(gram_matrix)[:, -1, -1]  # of the last term's regression on the others
    return np.sqrt(squared_residuals / (gram_matrix[:, 0, 0] + gram_matrix[:, 1, 1]))


def _compute_mismatched_areas(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the fraction of pixels whose gradients disagree. It rejects one shape on two different backgrounds."""
    difference, total = (np.hypot(*np.gradient(images, axis=(1, 2))) for images in (first - second, first + second))
    return (difference > np.maximum(total / 2, GRADIENT_FLOOR)).mean((1, 2), dtype=np.float32)


def _normalize_images(images: FloatArray) -> FloatArray:
    return (images - images.mean((1, 2), keepdims=True)) / (images.std((1, 2), keepdims=True) + 1e-3)


def _compute_rms_difference(first: NDArray, second: NDArray) -> FloatArray:
    return np.sqrt(np.square(first.astype(np.float32) - second).mean(tuple(range(1, first.ndim))))


def _blur_images(images: FloatArray, sigma: float) -> FloatArray:
    kernel = scipy.ndimage.gaussian_filter1d(np.eye(LUMA_SIZE, dtype=np.float32), sigma, axis=0)
    return kernel @ images @ kernel.T  # several times faster than filtering each image


def _normalize_rows(rows: NDArray, floor: float = 1e-6) -> NDArray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), floor)


def _compute_descriptors(luma: NDArray[np.uint8], chroma: NDArray[np.uint8]) -> FloatArray:
    """Return the lowest DCT coefficients, which a small shift barely changes, and the mean color."""
    coefficients = (
        scipy.fft.dctn(luma.astype(np.float32), axes=(1, 2), norm="ortho")[:, :4, :4].reshape(-1, 16) / LUMA_SIZE
    )
    layout = _normalize_rows(coefficients[:, 1:], floor=1)
    return np.hstack([layout, coefficients[:, :1] / 200, chroma.mean((2, 3), dtype=np.float32) / 15])


def _compute_detail_spectra(luma: NDArray[np.uint8]) -> NDArray[np.complex64]:
    """Return unit-norm spectra of the high-pass filtered thumbnails.

    Dividing by the local contrast gives every region the same weight, so that one strong edge that two images share
    does not outweigh their different backgrounds.
    """
    smooth = _blur_images(luma.astype(np.float32), 0.4)
    detail = smooth - _blur_images(smooth, 0.8)
    detail /= np.sqrt(_blur_images(detail**2, 1) + CONTRAST_FLOOR**2)
    spectra = scipy.fft.rfft2(detail * _WINDOW)[:, _ROW_FREQUENCIES, _COLUMN_FREQUENCIES]
    return np.ascontiguousarray(_normalize_rows(spectra))


def _list_frequencies() -> tuple[IndexArray, IndexArray]:
    """Return the row and column frequencies up to MAX_FREQUENCY, one of each conjugate pair."""
    rows, columns = np.mgrid[-MAX_FREQUENCY : MAX_FREQUENCY + 1, : MAX_FREQUENCY + 1]
    selected = (np.hypot(rows, columns) <= MAX_FREQUENCY) & ((columns > 0) | (rows > 0))
    return rows[selected], columns[selected]


def _build_shift_basis() -> FloatArray:
    """Return the matrix that maps a cross spectrum, viewed as reals, to the correlation at each of _SHIFTS."""
    phases = _SHIFTS @ np.stack([_ROW_FREQUENCIES, _COLUMN_FREQUENCIES])
    return np.exp(-2j * np.pi * phases / LUMA_SIZE).astype(np.complex64).view(np.float32).T


_TAPER = np.interp(range(LUMA_SIZE), [0, 4, LUMA_SIZE - 5, LUMA_SIZE - 1], [0, 1, 1, 0]).astype(np.float32)
_WINDOW = np.outer(_TAPER, _TAPER)  # a shift changes the content at the borders
_ROW_FREQUENCIES, _COLUMN_FREQUENCIES = _list_frequencies()
_SHIFTS = (np.indices((4 * MAX_SHIFT + 1,) * 2).reshape(2, -1).T / 2 - MAX_SHIFT).astype(np.float32)
_SHIFT_BASIS = _build_shift_basis()
