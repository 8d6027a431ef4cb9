"""Table 1: CIFAR-100-LT at three imbalance factors, each loss with and without CMO."""

from cmo_bench.paper_tables import PAIRED_LOSSES, run_table

FACTORS = "dataset.imbalance_factor=100,50,10"
SWEEPS = [
    f"{FACTORS} loss=ib augmentation=none",
    *(f"{FACTORS} {loss} augmentation=none,cmo" for loss in PAIRED_LOSSES),
]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none", columns="dataset.imbalance_factor")
