# The second branch of transform=strong, for every image: color jitter, grayscale and blur.
