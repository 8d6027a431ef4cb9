# The first branch of transform=strong, for every image: AutoAugment and cutout in memory, RandAugment on files.
