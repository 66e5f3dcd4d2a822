import psutil
import pytest
import torch

from isotrain.system.memory import free_memory, host_memory

MIB = 2**20


def machine(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def version_2(folder, limit, used, cached=0):
    stat = f"anon {used - 2 * cached}\nactive_file {cached}\ninactive_file {cached}"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


def test_cached_files_do_not_count_against_a_limit(tmp_path):
    root = machine(tmp_path, "0::/", version_2(".", 100 * MIB, 90 * MIB, cached=20 * MIB))
    assert host_memory(root) == (100 * MIB, 50 * MIB)


def test_the_limit_of_an_enclosing_group_applies(tmp_path):
    files = version_2("job", 100 * MIB, 70 * MIB) | version_2("job/task", "max", 10 * MIB)
    assert host_memory(machine(tmp_path, "0::/job/task", files)) == (100 * MIB, 30 * MIB)


def test_a_container_of_version_1_sees_its_own_group_at_the_top(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 100 * MIB,
        "memory/memory.usage_in_bytes": 60 * MIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
    }
    root = machine(tmp_path, "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", files)
    assert host_memory(root) == (100 * MIB, 50 * MIB)


@pytest.mark.parametrize("limit", ["max", 2**63 - 4096, None])
def test_without_a_limit_it_is_the_machines_memory(tmp_path, limit):
    root = machine(tmp_path, "0::/", version_2(".", limit, MIB)) if limit else tmp_path
    total, available = host_memory(root)
    assert total == psutil.virtual_memory().total
    assert 0 < available < total


def test_a_cpu_has_part_of_the_hosts_memory_free():
    assert 0 < free_memory(torch.device("cpu")) < host_memory().total
