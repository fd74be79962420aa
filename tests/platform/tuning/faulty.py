"""A detector for fault injection: its `fault` setting selects how the loss computation fails."""

import errno
import os
import signal
from typing import Literal

import torch

from detlab.environment import get_home_directory
from detlab_detectors.dense.fcos import Fcos, FcosConfig
from detlab_detectors.settings import shape


class FaultyConfig(FcosConfig):
    fault: Literal["none", "nan", "memory", "error", "death", "disk"] = shape(
        "none", "the fault to inject into the loss"
    )


class Faulty(Fcos):
    Config = FaultyConfig

    def losses(self, outputs, targets, noise):
        terms = super().losses(outputs, targets, noise)
        match self.config.fault:
            case "nan":
                terms["box"] = terms["box"]._replace(total=terms["box"].total * torch.nan)
            case "memory":
                torch.empty(2**55)
            case "error":
                raise RuntimeError("device-side assert triggered")
            case "disk" if (get_home_directory() / "full").exists():
                raise OSError(errno.ENOSPC, "No space left on device")
            case "death":
                os.kill(os.getpid(), signal.SIGKILL)
        return terms
