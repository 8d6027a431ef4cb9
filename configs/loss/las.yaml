# Label-aware smoothing, with the constants of MiSLAS for ImageNet-LT and iNaturalist.
_target_: cmo_bench.losses.LabelAwareSmoothing
head_smoothing: 0.3
tail_smoothing: 0.0
