"""Readers that build a `Dataset` from files on disk, without importing torch."""
