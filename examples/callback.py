"""Logging a smoothed loss, and stopping once it is low enough, as a plug-in whose state survives a restart.

flexbert train config.yaml imports=examples/callback.py callbacks.smoothed_loss.stop_below=3.5
"""

import flexbert


@flexbert.register("callback", "smoothed_loss")
class SmoothedLoss(flexbert.Callback):
    def __init__(self, memory: float = 0.9, stop_below: float = 0.0):
        self.memory = memory
        self.stop_below = stop_below
        self.mean = None

    def after_step(self, run):
        loss = run.metrics["loss"]
        self.mean = loss if self.mean is None else self.memory * self.mean + (1 - self.memory) * loss
        run.metrics["smoothed_loss"] = self.mean
        if self.mean < self.stop_below:
            run.stop()

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]
