"""A label file gives the same examples as class directories, in any spreadsheet dialect."""

import csv
import io
import tempfile
import unicodedata
from pathlib import Path

import pytest
from helpers import serialize_state
from hypothesis import given, settings
from hypothesis import strategies as st

import everlearn
from everlearn import DataError
from everlearn.data.sources import open_source

EXPECTED = [("café", "img/é 1.jpg"), ("dog", "img/2.jpg")]


@pytest.fixture
def write_label_file(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ["é 1.jpg", "2.jpg", "3.jpg", "a,b.jpg"]:
        (tmp_path / "img" / name).touch()

    def write_label_file(text, encoding="utf-8", name="pets.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_label_file


def list_examples(file, split="train"):
    split_index = open_source(file).list_split(split)
    return split_index and [
        (example.label, example.source.relative_to(file.parent).as_posix())
        for example in split_index.examples
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/é 1.jpg,café\nimg/2.jpg,dog\n",
        "img/2.jpg,dog\nimg/é 1.jpg,café",
        "path\tlabel\r\nimg/é 1.jpg\tcafé\r\nimg/2.jpg\tdog\r\n",
        "path,label\rimg/é 1.jpg,café\rimg/2.jpg,dog\r",
        "sep=;\nDatei;Klasse\nimg\\é 1.jpg;café\nimg\\2.jpg;dog\n",
        "My pets,,\n,,\nLabel , File Name,\ncafé\u00a0, img/é 1.jpg ,\n,,\ndog,img/2.jpg,\n\n",
        '"","path","note","label"\n"1","img/é 1.jpg","a,\nb","café"\n"2","img/2.jpg","","dog"\n',
        ",path,label\n0,img/é 1.jpg,café\n,path,label\n1,img/2.jpg,dog\n2,img/2.jpg,dog\n",
        unicodedata.normalize("NFD", "path,label\nimg/é 1.jpg,café\nimg/2.jpg,dog\n"),
        "path,label,split\nimg/é 1.jpg,café,\nimg/2.jpg,dog,\n",
        "path,label,ok,no\nimg/é 1.jpg,café,valid\nPath,Label,OK,No\nimg/2.jpg,dog,valid,x",
        "id,path,label\n1,,cat\n2,img/é 1.jpg,café\n3,img/3.jpg,#WERT!\n4,img/2.jpg,dog\n",
        "file,class,camera\n" + "img/3.jpg,,a\n" * 1000 + "img/é 1.jpg,café,a\nimg/2.jpg,dog,b\n",
    ],
    ids=lambda text: ascii(text[:20]),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spreadsheet_dialects_and_encodings_are_parsed(write_label_file, text, encoding):
    assert list_examples(write_label_file(text, encoding)) == EXPECTED


@pytest.mark.parametrize(
    "header", ["path,label,split\n", "photo,kind,part\n", "file,class,phase\n", ""]
)
def test_split_column_assigns_rows(write_label_file, header):
    file = write_label_file(
        f"{header}img/é 1.jpg,a,Train\nimg/2.jpg,b,validation\nimg/3.jpg,c,TEST\n"
    )
    assert [list_examples(file, split)[0][0] for split in ["train", "val", "test"]] == [
        "a",
        "b",
        "c",
    ]


def test_labels_stay_text(write_label_file):
    file = write_label_file("path,label\nimg/2.jpg,007\nimg/3.jpg,NA\nimg/é 1.jpg,train\n")
    assert [label for label, _ in list_examples(file)] == ["007", "NA", "train"]


def test_source_name_is_file_stem_or_parent_directory(write_label_file, tmp_path):
    assert open_source(write_label_file("img/2.jpg,dog")).name == "pets"
    assert open_source(write_label_file("img/2.jpg,dog", name="Labels.CSV")).name == tmp_path.name


def test_incomplete_rows_are_reported(write_label_file):
    file = write_label_file("path,label\nimg/2.jpg,dog\nimg/3.jpg,\nimg/é 1.jpg,#N/A\n,cat\n")
    split_index = open_source(file).list_split("train")
    assert [(entry.path[-6:], entry.reason) for entry in split_index.skipped] == [
        ("line 3", "no label for img/3.jpg"),
        ("line 4", "no label for img/é 1.jpg"),
        ("line 5", "no path"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row with an image's path"),
        ("path,label\n", "no row with an image's path"),
        ("img/2.jpg\nimg/3.jpg\n", "no row with an image's path"),
        ("img/2.jpg,dog,brown\nimg/3.jpg,cat,grey\n", "which column .* holds the label"),
        ("path,label,label\nimg/2.jpg,dog,brown\n", "which column .* holds the label"),
        ("path,label\nimg/2.jpg,dog\nimg/2.jpg,cat\n", "line 3: .* another label .* line 2"),
        ("img/2.jpg,dog,train\n./img/2.jpg,dog,test\n", "line 2: .* or split on line 1"),
        ("path,label,partition\nimg/2.jpg,dog,0\n", "line 2: split must be .* got '0'"),
        ("path,label,split\nimg/2.jpg,dog,dev\n", "line 2: split must be .* got 'dev'"),
        (
            "path,label,split\nimg/2.jpg,dog,test\nimg/3.jpg,dog,\n",
            "line 3: split must be .* got ''",
        ),
        ("path,label\nimg/2.jpg,dog\nimg/3.jpg,Dog\n", "line 3: 'Dog' is 'dog' on line 2"),
        ("path,label\nimg/2.jpg,dog\nimg/3.jpg,dog.\n", "line 3: 'dog.' is 'dog'"),
        ("path,label\nimg/2.jpg,dog\nimg/3.jpg,\uff44og\n", "is 'dog' on line 2"),
        ("path,label\nimg/2.jpg,1\nimg/3.jpg,1.0\n", "line 3: '1.0' is '1'"),
        (
            "path,label\nimg/2.jpg,dog\nimg/3.jpg,gull, herring\n",
            "line 3: expected at most 2 cells, got 3",
        ),
        ('path,label\nimg/2.jpg,dog\nimg/3.jpg,"cat\nimg/4.jpg,dog\n', "line 3: .* quotation"),
    ],
)
def test_open_source_rejects_ambiguous_label_file(write_label_file, text, message):
    with pytest.raises(DataError, match=message):
        open_source(write_label_file(text))


def test_unlabeled_test_rows_are_not_replaced_by_training_rows(write_label_file, model):
    file = write_label_file("path,label,split\nimg/2.jpg,tench,train\nimg/3.jpg,,test\n")
    with pytest.raises(DataError, match=r"line 3: no label for img/3\.jpg"):
        model.evaluate(file)


def test_open_source_rejects_legacy_code_page(write_label_file):
    with pytest.raises(DataError, match=r"line 3: .*CSV UTF-8"):
        open_source(write_label_file("path,label\nimg/2.jpg,dog\nimg/3.jpg,café\n", "cp1252"))


def test_open_source_rejects_workbook(write_label_file):
    with pytest.raises(DataError, match="is a workbook"):
        open_source(write_label_file("PK", name="pets.xlsx"))


LABEL_STRATEGY = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.just(" "), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        LABEL_STRATEGY.map(lambda text: unicodedata.normalize("NFC", f"<{text}>")),
        min_size=1,
        max_size=5,
        unique_by=lambda text: "".join(text.casefold().split()),
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(["path", "label", "split"]),
    st.booleans(),
)
def test_arbitrary_labels_round_trip(labels, delimiter, encoding, quoting, columns, has_header):
    rows = [
        {"path": f"{index}, x.png", "label": text, "split": "val"}
        for index, text in enumerate(labels)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter, quoting=quoting)
    writer.writerows([{name: name for name in columns}] * has_header + rows)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "list.csv")
        file.write_bytes(text.getvalue().encode(encoding))
        for row in rows:
            Path(directory, row["path"]).touch()
        assert list_examples(file, "val") == sorted((row["label"], row["path"]) for row in rows)


def test_label_file_trains_same_model_as_directory(run_cli, model, data_root, tmp_path):
    images = sorted((data_root / "first").rglob("*.png"), reverse=True)
    rows = [f"{image};{image.parent.name};{image.parts[-3]}" for image in images]
    (tmp_path / "first.csv").write_text("\n".join([*rows, "gone.png;ant;train"]))
    for model_directory, data in [("a", data_root / "first"), ("b", tmp_path / "first.csv")]:
        model.save(tmp_path / model_directory)
        exit_code, _, errors = run_cli(
            "add", tmp_path / model_directory, data, "--method", "lwf", "--epochs", "1"
        )
        assert exit_code == 0, errors
        assert "on 12 images" in run_cli("evaluate", tmp_path / model_directory, data)[1]
    assert "gone.png: no such file" in errors
    assert serialize_state(everlearn.load(tmp_path / "a")) == serialize_state(
        everlearn.load(tmp_path / "b")
    )
