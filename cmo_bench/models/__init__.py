"""Classifiers: a backbone that maps images to features, followed by a linear or cosine head."""
