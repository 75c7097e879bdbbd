"""Python imports this before the script, and so runs the script itself, with nothing in between."""

import importlib
import os
import sys

_here = os.path.dirname(__file__)
# The library that was started, even if it was found through the current folder.
_library = os.path.normpath(os.path.join(_here, "..", "..", ".."))
sys.path.remove(_here)
sys.path.append(_library)
try:
    from pyhookext.runner.process import start
finally:
    sys.path.pop()
start()

# The one that this hides. If there is none, `site` takes the ImportError as it always does.
del sys.modules[__name__]
importlib.import_module(__name__)
