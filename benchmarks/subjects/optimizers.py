"""An AdamW with a schedule and master weights, in which one fault at a time can be planted."""

import torch

LR, BETAS, EPS, DECAY, WARM_UP = 1e-3, (0.9, 0.999), 1e-8, 0.1, 10
FAULTS = (
    "does nothing",
    "eps inside the root",
    "eps before the bias correction",
    "eps ten times as large",
    "no first bias correction",
    "no second bias correction",
    "bias correction stuck at step 1",
    "bias correction one step ahead",
    "bias correction stops at step 50",
    "second beta of 0.99",
    "coupled decay",
    "no decay",
    "decay without the learning rate",
    "decay after the update",
    "decay without a gradient",
    "momentum goes on without a gradient",
    "skips zero gradients",
    "counter that parameters share",
    "schedule off by one",
    "state in bfloat16",
    "ignores strides",
    "counter is not saved",
    "second moment is not saved",
    "clips gradients at 5",
)


class AdamW(torch.optim.Optimizer):
    def __init__(self, params, fault=None):
        super().__init__(params, {"lr": LR})
        self.fault = fault

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                self.update(weight, weight.grad, group)
            elif self.fault == "decay without a gradient":
                weight.mul_(1 - group["lr"] * DECAY)
            elif self.fault == "momentum goes on without a gradient":
                self.update(weight, torch.zeros_like(weight), group)

    def update(self, weight, gradient, group):
        fault, state, lr = self.fault, self.state[weight], group["lr"]
        if not state:
            dtype = torch.bfloat16 if fault == "state in bfloat16" else None
            state.update(
                step=0, mean=torch.zeros_like(weight, dtype=dtype), power=torch.zeros_like(weight, dtype=dtype)
            )
        state["step"] += 1
        group["updates"] = group.get("updates", 0) + 1
        step = {
            "bias correction stuck at step 1": 1,
            "bias correction one step ahead": state["step"] + 1,
            "bias correction stops at step 50": min(state["step"], 50),
            "counter that parameters share": group["updates"],
        }.get(fault, state["step"])

        if fault == "coupled decay":
            gradient = gradient + DECAY * weight
        elif fault == "ignores strides":
            gradient = gradient.as_strided(gradient.shape, gradient.contiguous().stride())
        elif fault == "clips gradients at 5":
            gradient = gradient.clamp(-5, 5)
        first, second = BETAS[0], 0.99 if fault == "second beta of 0.99" else BETAS[1]
        state["mean"].copy_(state["mean"].to(gradient.dtype).lerp(gradient, 1 - first))
        state["power"].mul_(second).add_((1 - second) * gradient * gradient)

        mean = state["mean"].to(weight.dtype) / (1 if fault == "no first bias correction" else 1 - first**step)
        correction = 1 if fault == "no second bias correction" else 1 - second**step
        power = state["power"].to(weight.dtype) / correction
        eps = {"eps ten times as large": 10 * EPS, "eps before the bias correction": EPS / correction**0.5}.get(
            fault, EPS
        )
        change = lr * mean / ((power + eps).sqrt() if fault == "eps inside the root" else power.sqrt() + eps)
        if fault == "skips zero gradients":
            change = change * (gradient != 0)

        decay = {"coupled decay": 0, "no decay": 0, "decay without the learning rate": DECAY}.get(fault, lr * DECAY)
        if fault == "decay after the update":
            weight.sub_(change).mul_(1 - decay)
        elif fault != "does nothing":
            weight.mul_(1 - decay).sub_(change)

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for state in self.state.values():
            if self.fault == "counter is not saved":
                state["step"] = 0
            elif self.fault == "second moment is not saved":
                state["power"].zero_()


def with_warm_up(optimizer, offset=1):
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + offset) / WARM_UP))


def planted(fault):
    return lambda params: with_warm_up(AdamW(params, fault), 2 if fault == "schedule off by one" else 1)


def stock(params):
    return with_warm_up(torch.optim.AdamW(params, LR, BETAS, EPS, DECAY))


def mixed_precision(keeps_master_weights):
    """A loop for `check_steps`: plain SGD on 16-bit weights, which yields its float32 copy of them."""

    def train(weight, gradients):
        master = weight.float()
        yield master
        for gradient in gradients:
            master = (master if keeps_master_weights else master.to(weight.dtype).float()) - LR * gradient.float()
            yield master

    return train
