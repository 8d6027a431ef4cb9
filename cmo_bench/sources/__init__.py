"""Image sources, which turn a dataset's splits into batches on the device."""
