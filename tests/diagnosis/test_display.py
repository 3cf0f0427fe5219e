from dataclasses import replace

from surefoot import Diagnosis
from surefoot._records import Location

FOUND = Diagnosis(
    phase="forward",
    module="encoder.norm",
    filename="train.py",
    lineno=31,
    function="Encoder.forward",
    source="scaled = x / x.std(dim=1, keepdim=True)",
    samples=[17],
    hint="div computed 0 / 0 = NaN in 64 of 2,048 values.\nAdd an epsilon.",
)


def test_the_text_gives_the_place_the_line_the_sample_and_the_cure():
    assert str(FOUND).splitlines() == [
        "train.py:31, in Encoder.forward (encoder.norm)",
        "    scaled = x / x.std(dim=1, keepdim=True)",
        "div computed 0 / 0 = NaN in 64 of 2,048 values, from sample 17 of this batch.",
        "Add an epsilon.",
    ]


def test_a_library_line_is_shown_from_its_package_on():
    library = Location("/env/site-packages/lib/layers.py", 9, "Layer.forward", "return a / b")
    assert "\nlib/layers.py:9, in Layer.forward\n    return a / b\n" in str(replace(FOUND, library=library))


def test_a_long_list_of_samples_is_cut_short():
    assert "8, 9 and 990 more of this batch" in str(replace(FOUND, samples=list(range(1000))))


def test_a_diagnosis_with_little_in_it_still_reads():
    assert str(Diagnosis(harm="the loss is NaN")) == "The loss is NaN."
    assert str(Diagnosis()) == "The cause is not known."


def test_names_and_source_stay_text():
    odd = "<script>\x1b[2J"
    found = replace(FOUND, module=odd, source=odd, hint=odd, harm=odd, context=((31, odd),))
    assert "\x1b" not in str(found) + found._repr_html_()
    assert "<script>" not in found._repr_html_()
    assert found._repr_html_().count("&lt;script&gt;") == 4
