"""Table 3: CMO against random oversampling and Remix."""

from cmo_bench.paper_tables import CE, CE_DRW, LDAM_DRW, RIDE, run_table

SWEEPS = [f"{loss} augmentation=none,ros,remix,cmo" for loss in (CE, CE_DRW, LDAM_DRW, RIDE)]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none")
