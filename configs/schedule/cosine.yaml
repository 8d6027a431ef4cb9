# Half a cosine from the end of the warm-up to zero.
