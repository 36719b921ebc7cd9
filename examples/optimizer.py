"""Lion (Chen et al., 2023), as a plug-in.

flexbert train config.yaml imports=examples/optimizer.py optimizer=null "optimizer={name: lion, lr: 3e-4}"
"""

import torch

import flexbert


@flexbert.register("optimizer", "lion")
class Lion(torch.optim.Optimizer):
    def __init__(self, model, lr: float, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0):
        super().__init__(model.parameters(), {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - fast).sign()
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(parameter.grad, 1 - slow)
