"""The value range that all deep images of a dataset share."""

from cmo_bench.datasets.dataset import FileSplit
from cmo_bench.errors import UserError, format_truncated_list

MIN_DARKENING_FACTOR = 16  # an image scaled down by this factor uses at most 16 of 256 levels
MAX_OUTLIER_FRACTION = 0.1


def infer_dataset_max_value(split: FileSplit) -> float | None:
    """Return the largest full-scale value among the deep images of `split`, or None if it has no deep image.

    Raise `UserError` if a few outlier files set a value that makes all other deep images nearly black.
    """
    if split.scan is None or not split.scan.max_values.any():
        return None
    max_values = split.scan.max_values
    max_value = float(max_values.max())
    bright_mask, deep_count = max_values > max_value / MIN_DARKENING_FACTOR, int((max_values > 0).sum())
    if bright_mask.sum() <= MAX_OUTLIER_FRACTION * deep_count:
        names = format_truncated_list(split.select_subset(bright_mask).get_image_names(), 2)
        majority_value = max_values[~bright_mask].max()
        raise UserError(
            f"The value range 0 to {max_value:.10g} of {names} would make the other "
            f"{deep_count - bright_mask.sum():,} training images nearly black.\n"
            f"Rescale the outliers to 0 to {majority_value:.10g}, or set transform.max_value={max_value:.10g} "
            "if all images have that range."
        )
    return max_value
