"""Named scalar terms that a method, loss or mixer reports during a training step."""

from torch import Tensor, nn

from cmo_bench.errors import UserError

RESERVED_NAMES = ("epoch", "loss", "lr", "mixed", "seconds")
RESERVED_PREFIXES = ("test_", "validation_")


class TermLogger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logged_terms: dict[str, Tensor] = {}

    def log_term(self, name: str, value: Tensor) -> None:
        """Record a scalar for this step, without synchronizing with the device.

        Its mean over the epoch becomes the column `name` of metrics.csv and the tag `train/name` in TensorBoard.
        """
        if name in RESERVED_NAMES or name.startswith(RESERVED_PREFIXES):
            raise UserError(f"log_term cannot use the name {name!r}, which metrics.csv reserves. Choose another.")
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(
                f"log_term({name!r}, value) needs a tensor with one element. Pass its mean, without item()."
            )
        self.logged_terms[name] = value.detach().float().reshape(())
