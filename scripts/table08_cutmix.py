"""Table 8: CMO against plain CutMix."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

SWEEPS = [f"{loss} augmentation=cutmix,cmo" for loss in ABLATION_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=cutmix")
