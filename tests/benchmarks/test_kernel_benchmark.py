from benchmarks import kernels as benchmark
from rejoinder.agents import kernels


def test_every_variant_does_the_same_work_with_its_own_kernels_off():
    calls, names, before = [], set(kernels.NAMES), set(kernels.enabled)
    variants = {"none": (), "two": ("scan", "gates")}
    times = benchmark.measure(lambda step: calls.append((step, names - kernels.enabled)), variants, 0)
    assert [len(each) for each in times.values()] == [1, 1]
    assert (1, set()) in calls and (1, {"scan", "gates"}) in calls
    assert kernels.enabled == before


def test_the_table_has_a_row_for_each_job(ncm, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "keep_freed_memory", lambda: None)
    jobs = ["pretrain", "tune-self-play", "simulate-beam"]
    benchmark.main([str(ncm), "--off", "scan", "--seconds", "0", "--jobs", *jobs])
    head, _, *rows = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert head[3:] == ["scan off", "all off"]
    assert [(row[0], len(row)) for row in rows] == [(job, 5) for job in jobs]
