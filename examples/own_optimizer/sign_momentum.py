import torch


class SignMomentum(torch.optim.Optimizer):
    """Signum (Bernstein et al. 2018): step along the sign of the momentum, by `step_scale` times the learning rate."""

    def __init__(self, params: list[dict], *, lr: float, weight_decay: float, step_scale: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "step_scale": step_scale})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 0.1)
                parameter -= group["lr"] * (group["step_scale"] * momentum.sign() + group["weight_decay"] * parameter)
