"""What CUDA streams and graphs ask of the code that owns device state."""

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph, to run at its replays."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
