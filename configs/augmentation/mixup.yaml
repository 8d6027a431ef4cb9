background: shuffle
foreground: permuted
operation: blend
prob: 1.0
alpha: ${recipe.mixup_alpha}
start: 0.0
stop: 1.0
