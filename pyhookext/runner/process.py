"""The start and the end of the script's process. It must not import torch before the script."""

import atexit
import functools
import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from pyhookext.errors import leave_out_this_frame
from pyhookext.imports import after_import
from pyhookext.runner.messages import WORKERS, say, shielded
from pyhookext.runner.options import Options

if TYPE_CHECKING:
    from pyhookext.runner.search import Search

# Children that have used less processor time than this have not even imported torch.
_WORKER_SECONDS = 0.5


def start() -> None:
    process = _Process(Options.take_from_environment())
    # The first to be registered runs last, after the script's own.
    atexit.register(shielded(process.finish))
    process.follow_ranks()
    after_import("torch", shielded(process.begin_search))


class _Process:
    def __init__(self, options: Options) -> None:
        self._options, self._pid = options, os.getpid()
        self._search: Search | None = None
        self._has_launched_ranks = False
        self._children_seconds = os.times().children_user

    def begin_search(self) -> None:
        if os.getpid() == self._pid:
            from pyhookext.runner.search import Search

            self._search = Search(self._options)

    def follow_ranks(self) -> None:
        """Lightning, torchrun and Accelerate start each rank as a command with a `LOCAL_RANK`."""
        create = subprocess.Popen.__init__

        @functools.wraps(create)
        def create_rank(*args: Any, **kwargs: Any) -> None:
            given = kwargs.get("env") or {}
            if given.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK")):
                kwargs["env"], self._has_launched_ranks = self._options.added_to(given), True
            try:
                create(*args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise

        subprocess.Popen.__init__ = create_rank  # type: ignore[method-assign]

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        search = self._search
        if search:
            search.records.close()
        if self._has_launched_ranks or (search and search.records.any_trained):
            return
        if not (search and search.records.watched):
            reason = search.why_none() if search else "It did not import torch."
            say(f"found no model to watch in the script. {reason}")
        children_seconds = os.times().children_user - self._children_seconds
        if children_seconds > _WORKER_SECONDS or "multiprocessing.popen_forkserver" in sys.modules:
            say(f"the script started other processes, which may have done the training. {WORKERS}")
