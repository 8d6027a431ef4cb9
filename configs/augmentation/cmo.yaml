background: shuffle
foreground: weighted
operation: paste
prob: 0.5
alpha: 1.0
start: ${recipe.mix_start}
stop: ${recipe.mix_stop}
