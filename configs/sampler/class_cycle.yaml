# Visits the classes in shuffled cycles, as the second stage of MiSLAS does.
images_per_visit: 4
