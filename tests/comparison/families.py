from benchmarks.ports.scoring import FAMILIES
from tests.support import need_transformers_5


def named(name):
    if name in ("bert", "mixtral", "t5", "vit"):
        need_transformers_5()
    return next(each for each in FAMILIES if each.name == name)
