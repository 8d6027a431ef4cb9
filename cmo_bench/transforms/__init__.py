"""Image transforms, for in-memory tensors and for files."""
