"""One module per command, each with a `main(argv)` that parses and prints. torch is imported after validation."""
