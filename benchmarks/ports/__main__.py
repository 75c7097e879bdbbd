from benchmarks.ports.scoring import score

score(range(3))
