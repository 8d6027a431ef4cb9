# Class-balanced weights throughout (Cui et al. 2019).
start: 0.0
beta: 0.9999
