"""Table 10: blur, color jitter and Mixup in place of CMO's paste."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

SWEEPS = [f"{loss} augmentation=cmo_blur,cmo_jitter,cmo_mixup,cmo" for loss in ABLATION_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=cmo")
