# The defaults of the authors' code.
_target_: cmo_bench.losses.VectorScaling
gamma: 0.3
tau: 1.0
