"""The script's watched models, and the folder of each."""

import contextlib
import itertools
import re
import warnings
from multiprocessing.util import Finalize
from pathlib import Path

from torch import nn

from pyhookext.errors import Error, Notice
from pyhookext.log import open_logs
from pyhookext.log.folder import logs_inside, writers_in
from pyhookext.ranks import rank_and_count
from pyhookext.runner import summary
from pyhookext.runner.messages import cause, say, shielded
from pyhookext.runner.models import Ids
from pyhookext.runner.options import Options
from pyhookext.runner.watched import Watched
from pyhookext.torch_internals.interception import first_proposal

# A script that makes a model in every round, as federated learning does, must not fill the disk.
MOST_MODELS = 32


class Records:
    """The only model has the run's folder. Several have a subfolder each."""

    def __init__(self, options: Options) -> None:
        self._options, self.folder = options, Path(options.out)
        self.watched: list[Watched] = []
        self.any_trained = self.closed = self._is_closing = False
        self._has_folder, self._has_begun = not options.out_is_default, False

    def add(self, model: nn.Module, name: str, trained: Ids, awaits_training: bool) -> Watched:
        """`trained` is empty for a model that only runs, though it may be about to train."""
        self._begin()
        for each in self.watched:
            if each.model() is None and not each.closed:
                each.steps.end()
                each.close()
        name = re.sub(r"[^\w-]", "_", name)
        # Some file systems ignore case.
        taken = {each.name.lower() for each in self.watched}
        names = (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))
        name = next(each for each in names if each.lower() not in taken)
        watched = self._watch(model, name, trained, awaits_training)
        self.watched.append(watched)
        if len(self.watched) == MOST_MODELS:
            say(f"has found {MOST_MODELS} models, and watches no further ones.")
        return watched

    def drop_untrained(self, keeping: list[Watched]) -> None:
        """They were watched only in case that the script trains nothing."""
        self.any_trained = True
        for each in [x for x in self.watched if not x.steps.is_trained and x not in keeping]:
            self.watched.remove(each)
            each.close()
            if each.log:
                each.log.delete()
                if each.log.folder != self.folder:
                    _remove_if_empty(each.log.folder)
        if not self.watched and self._options.out_is_default and self._has_folder:
            # The ranks may have met since, and can now agree on one.
            self._has_folder = not _remove_if_empty(self.folder)

    def end_steps(self) -> None:
        for each in self.watched:
            if not each.closed:
                each.steps.end()

    def close(self) -> None:
        """At exit, or when SIGTERM is about to end the process."""
        if not self.closed:
            self.closed = self._is_closing = True
            for each in self.watched:
                shielded(each.close)()
            shielded(summary.tell)(self.watched)
            self._is_closing = False

    def flush(self) -> bool:
        """A launcher sends SIGTERM when another rank has failed, which must wait for the page."""
        return not self._is_closing

    def disown(self) -> None:
        self.closed = True

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        open_logs.add(self)
        # Just before the logs close by themselves.
        Finalize(None, self.end_steps, exitpriority=1)
        # Whoever runs a script this way wants our warnings, and not as errors.
        if not any(each[2] is Notice for each in warnings.filters):
            warnings.filterwarnings("default", category=Notice)

    def _watch(self, model: nn.Module, name: str, trained: Ids, awaits_training: bool) -> Watched:
        try:
            folder = self._folder_for(name)
            if awaits_training and folder.exists() and writers_in(folder):
                # A validation that crashes must not take the place of the run that is resumed.
                return Watched(model, name, trained, self._options, None)
            with contextlib.suppress(Error):
                return Watched(model, name, trained, self._options, folder)
            # The script may have put files of its own there.
            return Watched(model, name, trained, self._options, self.folder / name)
        except (Error, OSError) as error:
            # It raises again if the model was the cause.
            watched = Watched(model, name, trained, self._options, None)
            say(f"watches {name} without a log. {cause(error)}")
            return watched

    def _folder_for(self, name: str) -> Path:
        if not self._has_folder:
            self.folder, self._has_folder = _new_folder(Path(self._options.out)), True
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder = self.folder.resolve()
        for each in self.watched:
            if each.log and each.log.folder == self.folder:
                each.move(self.folder / each.name)
        return self.folder / name if self.watched or logs_inside(self.folder) else self.folder


def _new_folder(proposal: Path) -> Path:
    """One that no other run has, and the same on every rank."""
    for number in itertools.count(1):
        own = Path(f"{proposal}-{number}") if number > 1 else proposal
        with contextlib.suppress(FileExistsError):
            own.mkdir(parents=True)
            break
    agreed = Path(first_proposal("pyhookext/folder", str(own))) if rank_and_count()[1] > 1 else own
    if agreed != own:
        _remove_if_empty(own)
    return agreed


def _remove_if_empty(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.rmdir()
    return not folder.exists()
