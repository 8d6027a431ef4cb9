"""Table 2: 400 epochs with strong transforms on CIFAR-100-LT."""

from cmo_bench.paper_tables import ABLATION_LOSSES, BALANCED_SOFTMAX, run_table

SWEEPS = [
    f"experiment=long transform=strong {loss} augmentation=none,cmo" for loss in (*ABLATION_LOSSES, BALANCED_SOFTMAX)
]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none")
