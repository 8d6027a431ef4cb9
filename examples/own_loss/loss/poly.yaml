_target_: poly_loss.PolyLoss
epsilon: 2.0
