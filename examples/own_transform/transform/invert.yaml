_target_: random_invert.RandomInvert
probability: 0.1
