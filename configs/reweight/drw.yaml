# Deferred re-weighting (Cao et al. 2019).
start: ${recipe.drw_start}
beta: 0.9999
