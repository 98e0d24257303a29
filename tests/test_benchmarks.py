from benchmarks import gpu
from benchmarks.harness import Bench


def test_the_gpu_benchmark_runs_at_a_small_size_on_the_cpu(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Bench, "disk_rate", 1e9)
    shape = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 256,
    }
    gpu.run(Bench(tmp_path, 1, [], False), "cpu", shape, 1000, layers=2, rows=400, width=8)
    printed = capsys.readouterr().out
    assert "bare forward pass" in printed
    assert "PCA" in printed
