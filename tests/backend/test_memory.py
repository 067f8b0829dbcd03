"""The memory that a process may really use, and the error when it runs out."""

import pytest

from smoothjax._backend import memory

resource = pytest.importorskip("resource")


def test_the_limit_of_each_enclosing_cgroup_counts(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old/job\n3:cpu:/other\n0::/slurm/job/step\n",
        "sys/fs/cgroup/memory/old/job/memory.limit_in_bytes": "7\n",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "sys/fs/cgroup/slurm/job/memory.max": "5\n",
        "sys/fs/cgroup/other/memory.max": "1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(memory._cgroup_limits(tmp_path)) == [5, 7]


def test_the_least_limit_holds(monkeypatch):
    monkeypatch.setattr(memory, "_cgroup_limits", lambda _: [3 * 10**8])
    assert "has 0.3 GB" in memory.memory_shortage(10**9, None)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**8, resource.RLIM_INFINITY))
    assert "has 0.1 GB" in memory.memory_shortage(10**9, None)
    assert memory.memory_shortage(10**8, None) is None


def test_pytorch_running_out_of_memory_names_the_batch_size():
    torch = pytest.importorskip("torch")
    with pytest.raises(memory.OutOfMemory, match=r"64 rows.*`batch_size`"), memory.explained(64):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(memory.OutOfMemory), memory.explained(64):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    with pytest.raises(RuntimeError, match=r"^Other"), memory.explained(64):
        raise RuntimeError("Other")
