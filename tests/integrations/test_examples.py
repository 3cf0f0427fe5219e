"""Runs the frameworks' examples as scripts. They share this process, since importing a framework is slow."""

import re
import runpy
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from surefoot import load_incidents
from tests.integrations.entry_points import forget_accelerate

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def culprit_line(incident):
    return Path(incident.diagnosis.filename).read_text().splitlines()[incident.diagnosis.lineno - 1]


def test_the_lightning_example_skips_its_constant_row_and_learns(capsys):
    output = output_of("lightning_skip_bad_batches.py", capsys)
    assert re.findall(r"Step (\d+): skip, samples \[17\]", output) == ["12", "44", "76"]
    assert float(re.search(r"Accuracy: (\S+)", output)[1]) > 0.8
    assert "x.std" in culprit_line(load_incidents("incidents")[0])


@pytest.mark.pretrained
def test_the_fine_tune_skips_the_example_without_an_answer_and_learns(capsys):
    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    forget_accelerate()
    output = output_of("huggingface_fine_tune.py", capsys)
    assert re.findall(r"Step \d+: .*", output) == ["Step 2: skip, samples [1]"]
    before, after = map(float, re.search(r"Loss: (\S+) before, (\S+) after", output).groups())
    assert after < before - 1
    assert "losses.sum(1) /" in culprit_line(load_incidents("incidents")[0])
