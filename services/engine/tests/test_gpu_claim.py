"""Engines that see the same GPUs. A script stands in for nvidia-smi."""

import os

from tokenmill_config import Config, replace
from tokenmill_engine.executors.gpu_claim import claim_gpus


def test_engines_take_free_gpus_and_say_so_when_none_is_left(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = replace(Config(), fleet={"gpu_lock_dir": str(tmp_path / "locks")})

    def another_engine():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
        return claim_gpus(config)

    with another_engine():
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
        with another_engine():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
            with another_engine():
                assert "shares the first" in caplog.text
    with another_engine():
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
