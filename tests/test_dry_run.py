import re

import pytest
from transformers import Qwen2Config

from opid.cli import main
from opid.config_file import load_config
from opid.dry_run import memory_per_gpu


def test_a_dry_run_counts_analyzer_calls_and_needs_no_key_or_folder(toy, tmp_path, capsys):
    main(["train", "--dry-run", *toy, "method.skills.name=llm", "steps=10", "method.schedule=[[0, 1], [6, 0]]"])
    printed = capsys.readouterr().out
    assert f"Analyzer calls: {5 * 2 * 4}," in printed and re.search(r"about [\d.]+ GB", printed)
    assert not (tmp_path / "run").exists()
    (tmp_path / "printed.yaml").write_text(printed)
    assert load_config(tmp_path / "printed.yaml").steps == 10


def test_memory_follows_the_stage(toy, tmp_path):
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    Qwen2Config(**shape, num_key_value_heads=4, vocab_size=152064).save_pretrained(tmp_path)  # 7.62B weights

    def state(*settings):
        memory = memory_per_gpu(load_config(toy[0], [f"model.name={tmp_path}", *settings]), 8, True, False)
        return sum(memory[part] for part in ("weights", "reference", "gradients", "optimiser")) / 7.62e9

    assert state("zero.stage=1") == pytest.approx(2 + 2 + 4 + 12 / 8, rel=0.01)
    assert state("zero.stage=3") == pytest.approx(2 + (2 + 4 + 12) / 8, rel=0.01)
    assert state("lora.rank=8") == pytest.approx(2, rel=0.01)
