background: shuffle
foreground: none
operation: none
