# The AutoAugment and SimCLR branches of the 400-epoch recipes.
