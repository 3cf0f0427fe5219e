import re
import runpy

from tests.distributed.launching import ROOT, torchrun


def test_the_plain_loop(capsys, caplog):
    runpy.run_path(str(ROOT / "examples/plain_loop.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert float(re.search(r"Epoch 2: loss (\S+)", output)[1]) < 0.4
    assert "48 steps, 3 skipped" in output
    assert "for dataset row 401 (sample 17 of this batch)" in caplog.text


def test_fsdp2_under_torchrun(tmp_path):
    output = torchrun(2, str(ROOT / "examples/torchrun_fsdp2.py"), folder=tmp_path)
    assert "Step 12: skip, began on ranks [1]" in output
    assert "from sample 17 of this batch" in output
    assert float(re.search(r"Last loss: (\S+)", output)[1]) < 0.5
