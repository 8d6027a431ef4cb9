"""Methods published alongside or after CMO, on CIFAR-100-LT at three imbalance factors."""

from cmo_bench.paper_tables import BALANCED_SOFTMAX, CE, MISLAS_STAGE, run_table

METHODS = (
    f"{CE} augmentation=none",
    f"{BALANCED_SOFTMAX} augmentation=cmo",
    "loss=vs augmentation=none",
    "experiment=sam",
    "method=bcl,proco,glmc",
    "experiment=mislas_stage1",
)
SWEEPS = [f"dataset.imbalance_factor=100,50,10 {method}" for method in METHODS]

if __name__ == "__main__":
    run_table(
        __doc__,
        SWEEPS,
        baseline="method=supervised,loss=ce,augmentation=none",
        columns="dataset.imbalance_factor",
        second_stages=MISLAS_STAGE,
    )
