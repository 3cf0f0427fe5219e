import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot._errors import UsageError
from surefoot._logs import check_runs, read_runs
from tests.logs.reading import read_curve


def read(text, **options):
    Path("log.csv").write_bytes(text.encode())
    return read_curve(Path("log.csv"), **options)


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n10,2.5\n2000,0.125\n",
        "\ufeffstep,loss\r\n10,2.5\r\n2000,0.125",
        "STEP\tLoss\n10\t2.5\n2000\t0.125\n",
        "step\tloss\n10\t2,500\n2000\t0,125\n",
        "step;loss\n10;2,500\n2 000;0,125\n",
        "step | loss\n10 | 2.5\n2000 | 0.125\n",
        "  step   loss\n    10    2.5\n  2000  0.125\n",
        '"step","loss"\n"10","2.5"\n"2,000","0.125"\n',
        "Training loss of run 7, second try\nExported,2024\n\nstep,loss\n10,2.5\n2000,0.125\n",
        "Loss report,,\n,,\nstep,loss,lr\n10,2.5,\n,,\n2000,0.125\n",
        "step,loss\n10,2.5\n# resumed\nstep,loss\n2000,0.125\n",
        "step,loss\n2000,0.125\n10,2.5\n",
        ",step,loss\n0,10.0,2.5\n1,15,n/a\n2,2e3,1.25E-1\n",
        "\tstep\tloss\n0\t10\t2.5\n1\t2000\t0.125\n",
        'step,loss\n10,tensor(2.5)\n2000,"tensor(0.125, grad_fn=<MeanBackward0>)"\n',
        'step,note,loss\n10,"two\nlines",2.5\n2000,,0.125\n',
        "Wall time,Step,Value\n1.7e9,10,2.5\n1.8e9,2000,0.125\n",
        "epoch,step,train_loss,val_loss\n0,10,2.5,\n0,10,,9\n1,2000,0.125,\n1,2000,,9\n",
        "step,train_loss_epoch,train_loss_step\n10,,2.5\n2000,,0.125\n2000,9,\n",
        "_step,trainer/global_step,Train/Loss,loss_scale\n0,10,2.5,1024\n1,2000,0.125,1024\n",
        "Iteration,valLoss,ce_loss\n10,9,2.5\n2000,9,0.125\n",
        "step,loss\n10,np.float32(2.5)\n2000,np.float64(0.125)\n",
        "Final loss: 0.125\nstep,loss,lr\n10,2.5\n2000,0.125\n",
        "run_id,key,value,step\na,acc,0.1,10\na,loss,2.5,10\na,val_loss,9,10\na,Loss,0.125,2000\n",
        "step\tkey\tvalue\n10\tloss\t2.5\n2000\tloss\t0.125\n",
        "step,dataset,loss\n10,test,2.5\n2000,test,0.125\n",
        "epoch,loss\n10,2.5\n2000,0.125\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_written(text):
    curve = read(text)
    assert (curve.steps, curve.losses, curve.notes) == ([10, 2000], [2.5, 0.125], [])


def test_thousands_may_be_grouped_by_points():
    assert read("step;loss\n1;1.250,5\n").losses == [1250.5]


def test_options_name_the_columns_in_any_case():
    curve = read("t,step,NLL,loss,g\n5,1,2.5,9,0.5\n", step="T", loss="nll", grad_norm="g")
    assert (curve.steps, curve.losses, curve.grad_norms) == ([5], [2.5], [0.5])


def test_gradient_norms_in_rows_of_their_own_join_the_loss_by_step():
    assert read("step,loss,grad_2.0_norm_total\n1,,7\n1,2.5,\n2,2.4,\n").grad_norms == [7, None]


def test_the_rows_of_a_resumed_run_replace_the_earlier_ones():
    curve = read("step,loss\n1,5\n2,4\n3,nan\n2,3\n3,2\n4,1\n")
    assert (curve.steps, curve.losses) == ([1, 2, 3, 4], [5, 3, 2, 1])
    assert curve.notes[0].endswith("resume: 2.")
    assert list(curve.replaced) == [3]


@pytest.mark.parametrize("first", [0, 1])
def test_steps_that_start_again_each_epoch_are_counted_through(first):
    rows = "".join(f"{epoch},{first + batch},{epoch}\n" for epoch in range(3) for batch in range(2))
    curve = read(f"epoch,batch,loss\n{rows}")
    assert (curve.steps, curve.losses) == (list(range(first, first + 6)), [0, 0, 1, 1, 2, 2])


def test_rows_are_counted_where_there_is_no_step():
    curve = read("epoch,loss\n0,3\n0,2\n1,1\n")
    assert curve.steps == [1, 2, 3]
    assert "--step" in curve.notes[0]


def test_a_loss_of_zero_is_dead_only_beside_a_non_finite_gradient_norm():
    curve = read("step,loss,grad_norm\n1,0.0,0.0\n2,0.5,inf\n3,0.0,nan\n")
    assert curve.losses[:2] == [0.0, 0.5]
    assert math.isnan(curve.losses[2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "it is empty"),
        ("step,loss\n", "no values under 'loss'"),
        ("1,2.5\n2,2.4\n", "no header"),
        ("step,reward\n1,2\n", "Choose one with --loss: 'step', 'reward'"),
        ("step,d_loss,g_loss\n1,2,3\n", "several columns could be the loss: 'd_loss', 'g_loss'"),
        ("step,loss,loss\n1,2,3\n", "two columns are named 'loss'"),
        ("title\nstep,loss\n1,2\n2,oops\n", "line 4, under 'loss': 'oops' is not a number"),
        ("step,loss\n1,2\nnan,2\n", "line 3, under 'step': 'nan' is not a step number"),
        ("step,loss\n1,2\n,2\n", "line 3 has a loss but nothing under 'step'"),
        ("step,loss\n1,2\n2,2,5\n", "line 3 has 3 cells, but the header has 2"),
        ("step\tloss\n1\t1,250\n", "could mark decimals or thousands"),
        ('step,loss\n1,2\n2,"3\n3,4\n', "not valid CSV"),
        ("step,loss,lr\n1,2,3\nstep,lr,loss\n2,3,2\n", "line 3 starts a table with other columns"),
        ("step,loss\n1,\0\n", "null bytes"),
        pytest.param("step,loss\n1,2\n2," + "9" * 200_000, "field larger than", id="huge cell"),
        pytest.param("," * 1_000_001, "more than 1,000,000 characters", id="huge line"),
        pytest.param("step,loss" + "\n" * 5_000_001, "more than 5,000,000 rows", id="too many rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        read(text)


def test_a_misspelt_option_lists_the_columns():
    with pytest.raises(UsageError, match=r"no column 'los'\. The columns are 'step', 'loss'"):
        read("step,loss\n1,2\n", loss="los")


@given(st.lists(st.floats(), min_size=1), st.sampled_from(",\t;| "))
def test_every_float_is_read_back_exactly(losses, separator):
    text = "".join(f"{step}{separator}{loss}\n" for step, loss in [("step", "loss"), *enumerate(losses)])
    assert repr(read(text).losses) == repr(losses)


PIECES = [*',;\t \n\n\n"#{}[]:/012', "step", "loss", "epoch", "fold", "val", "key", "value", "lr", "nan", "1e999"]


@given(st.lists(st.sampled_from(PIECES)))
def test_any_text_gives_a_verdict_or_a_usage_error(pieces):
    Path("log.csv").write_text("".join(pieces))
    try:
        verdicts = check_runs(read_runs(Path("log.csv")))
    except UsageError:
        return
    assert all(len(verdict.curve.steps) == len(verdict.curve.losses) > 0 for verdict in verdicts)
