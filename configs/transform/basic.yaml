# Crop and flip, with the dataset's constants.
