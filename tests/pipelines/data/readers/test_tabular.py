import gzip
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_sample_image

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import tabular
from ropeway.pipelines.data.readers.sources.checks import check_source
from ropeway.pipelines.data.refusing import refusing
from tests.support.driving import job

CLEAN = "length,width,class\n1.5,20,rosé\n-0.25,3,iris\n1200.5,4,rosé\n"
DEFAULTS = job("dataset=table dataset.path=t.csv").config.dataset.options


def load(content, path="t.csv", **options):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with refusing():
        return check_source(tabular.load(**DEFAULTS | {"path": Path(path)} | options))


def test_a_clean_table():
    source = load(CLEAN)
    assert source.train.inputs.tolist() == [[1.5, 20], [-0.25, 3], [1200.5, 4]]
    assert (source.class_names, source.train.labels.tolist()) == (("iris", "rosé"), [1, 0, 1])


GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + GERMAN.replace("\n", "\r\n") + ";;\r\n;;\r\n\r\n",
        GERMAN.replace("1200", "1.200").encode("cp1252"),
        GERMAN.replace(";", "\t").encode("utf-16"),
        "sep=;\n" + GERMAN,
        "Flowers,,\n\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\r").replace(",", " , "),
        CLEAN.partition("\n")[2],
        CLEAN.replace("class", "LABEL").replace("4,rosé", "4,rosé "),
        ',class,length,width\n0,rosé,1.5,20\n1,iris,-0.25,3\n2,rosé,"1,200.5",4\n',
        '"length","width","class"\n"1",1.5,20,"rosé"\n"2",-0.25,3,"iris"\n"3",1200.5,4,"rosé"\n',
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
    ],
)
def test_the_same_table_however_it_was_saved(content):
    assert load(content).sha256 == load(CLEAN).sha256


def test_other_alphabets():
    assert load(CLEAN.replace("iris", "Muë 👩")).class_names[0] == "Muë 👩"
    russian = CLEAN.replace("rosé", "роза").encode("cp1251")
    assert "dataset.encoding changes that" in load(russian).notes[0]
    assert load(russian, encoding="cp1251").class_names[1] == "роза"


@pytest.mark.parametrize("slip", ["iris.", "ｉｒｉｓ"])
def test_a_label_that_may_be_a_slip_stays_a_class_and_is_pointed_out(slip):
    source = load(f"{CLEAN}7,8,{slip}\n")
    assert slip in source.class_names
    assert f'"{slip}" and "iris" are two classes' in source.notes[-1]
    assert load("x,label\n1,C\n2,C++\n3,C#\n").notes == ()


def test_letter_case_parts_only_single_letters():
    assert load("x,label\n1,a\n2,A\n3,Cat\n4,cat\n5,cat\n").class_names == ("A", "a", "cat")


@pytest.mark.filterwarnings("error")
def test_a_workbook_gives_no_warning_and_a_merged_cell_is_read_once():
    sheet = (book := openpyxl.Workbook()).active
    for row in ["length", "width", "class"], [1.5, 20, "a"], [2, None, "b"], [3, 4, "a"]:
        sheet.append(row)
    sheet.merge_cells("B2:B3")
    book.save("t.xlsx")
    expected = pd.read_excel("t.xlsx", engine="openpyxl")[["length", "width"]]
    np.testing.assert_array_equal(load("", "t.xlsx").train.inputs, expected)


@pytest.mark.parametrize("photo", ["china.jpg", "flower.jpg"])
def test_pixels_whose_colours_are_planes_are_refused(photo):
    def as_table(arrays):
        table = pd.DataFrame(arrays.reshape(len(arrays), -1)).add_prefix("pixel")
        return table.assign(label=np.arange(len(table)) % 2).to_csv(index=False)

    whole = load_sample_image(photo)[::4, ::4]
    images = np.stack([whole[n : n + 16, 2 * n : 2 * n + 16] for n in range(0, 70, 7)])
    np.testing.assert_array_equal(load(as_table(images)).train.inputs, images)
    planes = as_table(images.transpose(0, 3, 1, 2))
    with pytest.raises(UserError, match="all red values first"):
        load(planes)
    assert load(planes, shape=(16, 16, 3)).train.inputs.shape == images.shape


def test_a_zipped_table():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
        archive.writestr("__MACOSX/._t.csv", "litter")
    assert load(CLEAN, "t.zip").sha256 == load(CLEAN).sha256


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",3,", ","), "Row 3 of t.csv has 2 cells, and the others have 3"),
        (CLEAN.replace(",3,", ",3,4,"), "Row 3 of t.csv has 4 cells"),
        ("a;label\n1.200;x\n3;y\n", "1.200, which may be a fraction or thousands"),
        ("1,5,0\n2,6,1\n", "not clear which column"),
        ("400,410,species\n" + "1,2,a\n3,4,b\n" * 3, "may be a header"),
        (CLEAN + '1,2,"iris\n3,4,iris\n', "Check its quotes"),
        ("a\tlabel\n1.200\tx\n950\ty\n", "may be a fraction or thousands"),
        ("a,label\n", "a header and no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_names_the_place(content, message, caplog):
    with pytest.raises(UserError, match=message):
        load(content)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("1,,a\n2,3,b\n4,5,a\n", [1, np.nan]),
        ("1,NA,a\n2,3,b\n4,5,a\n", [1, np.nan]),
        ("cat,,,3\n" + "dog,1,2,3\ncat,4,5,6\n" * 2, [np.nan, np.nan, 3]),
    ],
)
def test_a_first_row_with_gaps_is_neither_a_header_nor_a_title(content, first_row):
    np.testing.assert_equal(load(content).train.inputs[0], first_row)


def test_fractions_are_amounts_and_never_classes():
    fractions = "a,label\n1,0.5\n3,0.7\n"
    assert load(fractions).train.labels.tolist() == [0.5, 0.7]
    with pytest.raises(UserError, match=r"is 0\.5, which is not a class"):
        load(fractions, label_kind="classes")


RENTS = [500 + 7 * row**2 for row in range(30)]


def labelled(labels):
    return "x,label\n" + "".join(f"{row},{label}\n" for row, label in enumerate(labels))


@pytest.mark.parametrize("form", ["${}.50", "{} €", "{}%", "{}.5 kg"])
def test_amounts_with_a_unit_are_not_taken_for_classes(form):
    content = labelled(map(form.format, RENTS))
    with pytest.raises(UserError, match=r"Row 2, column label .* which is not a number"):
        load(content)
    assert len(load(content, label_kind="classes").class_names) == len(RENTS)


@pytest.mark.parametrize("form", ["n0{}", "class {}", "{}b", "{}.Cat"])
def test_names_with_a_number_are_classes(form):
    assert len(load(labelled(map(form.format, RENTS))).class_names) == len(RENTS)


def test_no_is_zero_only_in_a_column_without_amounts():
    content = "x,rent,lift\n1,950.5,Yes\n2,700,no\n3,820,1\n"
    labels = load(content, label_column=["rent", "lift"]).train.labels
    assert labels.tolist() == [[950.5, 1], [700, 0], [820, 1]]
    with pytest.raises(
        UserError, match=r"Row 3, column rent of t\.csv is no, which is not a number"
    ):
        load(content.replace("700", "no"), label_column=["rent", "lift"])


def test_a_row_of_totals_is_refused():
    assert load(labelled(RENTS), label_kind="numbers").train.labels.tolist() == RENTS
    with pytest.raises(UserError, match=r"Row 32 of t\.csv holds the total"):
        load(labelled([*RENTS, sum(RENTS)]), label_kind="numbers")


@pytest.mark.parametrize(
    "last", ["Total,{rent},{lift},{label}", "Gesamt,{rent},{lift},1", "Grand total,,,0", ",,,TOTAL"]
)
def test_a_row_of_totals_is_refused_beside_classes_too(last):
    rows = [(f"flat {n}", rent, "" if n == 3 else 1 + n % 3, n % 2) for n, rent in enumerate(RENTS)]
    content = "name,rent,lift,label\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    assert len(load(content).train) == 30
    content += last.format(**pd.read_csv("t.csv").sum(numeric_only=True))
    with pytest.raises(UserError, match=r"Row 32 of t\.csv holds the totals"):
        load(content)
    assert len(load(content, simple_columns=True).train) == 31  # as stored runs read it


def test_a_class_may_be_called_total():
    assert load("x,label\n1,total\n2,partial\n5,total\n").class_names == ("partial", "total")


@pytest.mark.parametrize(
    ("names", "wanted"), [("t,T", "T"), ("C,C#", "C#"), ("2019,2020", 2020), ("a,b_c", "B C")]
)
def test_the_label_column_is_the_one_whose_name_fits_best(names, wanted):
    source = load(f"x,{names}\n1,2,0.5\n3,4,0.7\n", label_column=wanted)
    assert source.train.labels.tolist() == [0.5, 0.7]


def test_a_label_column_that_stands_twice_does_not_become_an_input():
    with pytest.raises(UserError, match=r"rent fits 2 columns .* 1 or 2"):
        load("x,rent,rent\n1,0.5,0.5\n3,0.7,0.7\n", label_column="rent")


def test_an_ignored_column_is_not_taken_for_the_labels():
    source = load("a,category,species\n1,x,rose\n2,y,iris\n", ignore_columns=["category"])
    assert source.class_names == ("iris", "rose")


def test_the_label_column_by_name_or_index():
    for column in "B", 1, -2:
        assert load("a,b,c\n1,7,0\n2,10,1\n", label_column=column).class_names == ("7", "10")


def test_a_test_file_is_matched_by_column_name():
    Path("train.csv").write_text(CLEAN)
    Path("Test.csv").write_text("Class,Width,Length\nIRIS,9,8\n")
    test = load("", ".").test
    assert (test.inputs.tolist(), test.labels.tolist()) == ([[8, 9]], [0])
    Path("Test.csv").write_text("class,width,length\ntulip,9,8\n")
    with pytest.raises(UserError, match=r"Row 2 of Test\.csv has the label tulip"):
        load("", ".")


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.binary(max_size=40) | st.text(',;\t"\r\n .-e01a', max_size=60), st.integers(0, len(CLEAN))
)
def test_any_bytes_give_data_or_our_own_error(noise, place):
    noise = noise.encode() if isinstance(noise, str) else noise
    for content in noise, CLEAN.encode()[:place] + noise[:6] + CLEAN.encode()[place:]:
        with suppress(UserError):
            assert not np.isinf(load(content).train.inputs).any()
