"""See inside any PyTorch model at almost no cost.

    import pyhookext as hx

    with hx.watch(model) as mon:
        model(x).sum().backward()
    print(mon.report())

The names in `__all__` are the public interface. The submodules are private.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Torch reads some environment variables as it loads, so `pyhookext run` leaves that to the script.
if TYPE_CHECKING or "torch" in sys.modules:
    from pyhookext.public import *  # noqa: F403
    from pyhookext.public import __all__ as __all__
else:

    def __getattr__(name):  # noqa: ANN001, ANN202
        if find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        import_module("torch")
        public = import_module("pyhookext.public")
        globals().update({each: getattr(public, each) for each in (*public.__all__, "__all__")})
        globals().pop("__getattr__", None)
        return getattr(sys.modules[__name__], name)

    def __dir__():  # noqa: ANN202
        return sorted({*sys.modules[__name__].__all__, *globals()})
