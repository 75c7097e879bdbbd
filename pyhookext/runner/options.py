"""The command's options, and their way into the script's process."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_VARIABLE = "PYHOOKEXT_RUN"
_STARTUP = Path(__file__).with_name("startup")


@dataclass(frozen=True)
class Options:
    # Absolute, since the script may change its folder.
    out: str
    # Whether `out` is only a proposal, which ranks must agree on and no other run may have.
    out_is_default: bool
    every: int
    # None to go by the optimizer's state.
    first_step: int | None
    layers: list[str] | None
    at: list[str] | None
    on_nonfinite: Any
    on_spike: Any
    explain: bool

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment for a Python that is to be watched."""
        before = environment.get("PYTHONPATH")
        return {
            **environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), before])),
            _VARIABLE: json.dumps([asdict(self), before]),
        }

    @classmethod
    def take_from_environment(cls) -> "Options":
        """Undoes `added_to`, so that neither the script nor its children see a difference."""
        options, before = json.loads(os.environ.pop(_VARIABLE))
        del os.environ["PYTHONPATH"]
        if before is not None:
            os.environ["PYTHONPATH"] = before
        return cls(**options)
