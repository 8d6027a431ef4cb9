# SGD with the recipe's lr, momentum and weight_decay.
