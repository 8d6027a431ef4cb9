_target_: sign_momentum.SignMomentum
step_scale: 0.1
