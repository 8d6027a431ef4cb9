"""From the words on the command line to a checked, typed `Config` and its identity. Nothing here imports torch."""
