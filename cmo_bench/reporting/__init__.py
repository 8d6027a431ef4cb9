"""Tables and figures from saved runs. Nothing here imports torch."""
