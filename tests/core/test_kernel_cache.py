import subprocess
import sys


def test_a_cached_kernel_follows_a_change_in_its_callee(tmp_path):
    header = "from rerank_server.core.jit import kernel\n"
    (tmp_path / "rerank_outer.py").write_text(
        header + "from rerank_inner import inner\n@kernel\ndef outer(): return inner()"
    )

    def run(value):
        (tmp_path / "rerank_inner.py").write_text(f"{header}@kernel\ndef inner(): return {value}")
        program = "from rerank_outer import outer; print(outer(), sum(outer.stats.cache_hits.values()))"
        return subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path, text=True).split()

    assert [run(1), run(1), run(22)] == [["1", "0"], ["1", "1"], ["22", "0"]]
