import csv
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data.loading import identity, load_dataset
from gapscope.pipeline.data.table.columns import parse_numbers
from gapscope.pipeline.data.table.features import read_table
from gapscope.pipeline.support.errors import UserError
from hypothesis import given, settings
from hypothesis import strategies as st

FRAME = pd.DataFrame(
    {
        "size": np.arange(20) + 0.5,
        "mass": 1.125 + np.arange(20) ** 2,
        "site": ["north", "south", "far, west", "north"] * 5,
        "kind": ["iris", "rose"] * 10,
    }
)
CLEAN = FRAME.to_csv(index=False)
SEMICOLONS = FRAME.to_csv(index=False, sep=";", decimal=",")


@pytest.fixture
def table(tmp_path):
    numbers = itertools.count()

    def table(text, **keys):
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config(path, **keys)

    return table


def config(path, target="kind", standardize=False, **keys):
    return DataConfig("table", path=str(path), target=target, standardize=standardize, **keys)


def rows(data):
    return sorted(torch.cat([data.x, data.x_test]).tolist())


def test_numbers_come_first_and_then_one_hot_text(table):
    data = load_dataset(table(CLEAN))
    expected = np.column_stack([FRAME[["size", "mass"]], np.eye(3)[[0, 1, 2, 0] * 5]])
    assert rows(data) == expected.tolist()
    assert (data.x[:, 0].long() % 2 == data.y).all()
    assert data.description.startswith(
        "table: 20 rows of 5 features; classification into 2 classes (iris, rose); "
        "16 in the training pool, 4 for testing"
    )


def test_numbers_are_standardized_by_the_pool_and_indicators_are_not(table):
    raw, data = load_dataset(table(CLEAN)), load_dataset(table(CLEAN, standardize=True))
    pool = raw.x[:, :2]
    expected = (raw.x_test[:, :2] - pool.mean(0)) / pool.std(0, correction=0)
    torch.testing.assert_close(data.x_test[:, :2], expected)
    assert torch.equal(data.x[:, 2:], raw.x[:, 2:])


@pytest.mark.parametrize(
    "text",
    [
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Flowers, by kind\nTarget:,kind\n\n" + CLEAN,
        CLEAN.replace("\n", "\n,,,\n\n") + "Source: a garden\n",
        CLEAN.replace("kind", " KIND "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("rose", " Rose", 1).replace("iris", "iris.", 1),
        CLEAN.replace("\n10.5,", "\nsize,mass,site,kind\n10.5,"),
        FRAME.to_csv(sep="\t"),
        FRAME.assign(PlantId=range(20), seen=[f"{d}.01.2024" for d in range(1, 21)]).to_csv(),
        FRAME.assign(name=[f"plant {i}" for i in range(20)]).to_csv(index=False),
        FRAME.assign(size=[f"${value}" for value in FRAME["size"]]).to_csv(index=False),
        FRAME.to_csv(index_label=False),
        FRAME.to_csv(index_label=False, sep=";", decimal=","),
        FRAME.to_csv(index_label=False, sep=" ", quoting=csv.QUOTE_NONNUMERIC),
        FRAME.rename("plant {}".format).to_csv(index_label=False, sep="\t"),
        FRAME.assign(id=range(20))[["id", *FRAME]].to_csv(index_label=False),
        FRAME[:9].to_csv(index_label=False) + FRAME[9:].to_csv(index_label=False),
    ],
    ids=range(19),
)
def test_a_csv_saved_another_way_gives_the_clean_result(table, text):
    assert identity(table(text)) == identity(table(CLEAN))


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("title", ["", "kind is the label, from 0 to 1\n"])
def test_numpys_header_names_the_columns(table, tmp_path, separator, title):
    frame = FRAME.assign(kind=np.arange(20) % 2)[["kind", "size", "mass"]]
    path, header = tmp_path / "saved.txt", title + separator.join(frame)
    np.savetxt(path, frame, delimiter=separator, header=header, footer="end of the data")
    clean = frame.to_csv(index=False)
    for keys in ({}, {"target": "mass", "drop": ["kind"]}):
        assert identity(config(path, **keys)) == identity(table(clean, **keys))
    np.savetxt(path, frame, delimiter=separator)
    assert identity(config(path, "column1")) == identity(table(clean))


def test_a_name_with_a_hash_is_told_from_one_without(table):
    text = CLEAN.replace("size,mass", "# size,size")
    for dropped, same in (("# size", "size"), ("size", "mass")):
        assert identity(table(text, drop=[dropped])) == identity(table(CLEAN, drop=[same]))


def test_parquet_and_xlsx_give_the_csvs_result(table, tmp_path):
    folder = tmp_path / "my data/year=2024"
    folder.mkdir(parents=True)
    FRAME.set_axis(range(39, 0, -2)).to_parquet(folder / "a,b.parquet", index=True)
    with pd.ExcelWriter(folder / "a,b.xlsx") as book:
        pd.DataFrame({"About": ["flowers"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Flowers"
    for path in folder.iterdir():
        assert identity(config(path)) == identity(table(CLEAN))


def test_a_sheets_real_numbers_stay_right_beside_decimal_commas_in_text(tmp_path):
    FRAME.assign(size=[f"{i},5" for i in range(20)]).to_excel(tmp_path / "a.xlsx", index=False)
    for decimal in (None, "comma"):
        data = load_dataset(config(tmp_path / "a.xlsx", decimal=decimal))
        assert [row[:2] for row in rows(data)] == FRAME[["size", "mass"]].to_numpy().tolist()


def test_two_sheets_that_fit_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME.to_excel(book, sheet_name="2023")
        FRAME[:10].to_excel(book, sheet_name="2024")
    with pytest.raises(UserError, match=r"2023, 2024.*data\.sheet"):
        load_dataset(config(tmp_path / "a.xlsx"))
    assert len(rows(load_dataset(config(tmp_path / "a.xlsx", sheet="2024")))) == 10


def test_an_ambiguous_number_is_asked_about_and_the_answer_is_used(table):
    text = "x;kind\n" + "".join(f"{i}.250;{'ab'[i % 2]}\n" for i in range(1, 9))
    with pytest.raises(UserError, match=r"row 2, column 'x'.*1\.25 or 1250.*data\.decimal"):
        load_dataset(table(text))
    assert rows(load_dataset(table(text, decimal="point")))[0] == [1.25]
    assert rows(load_dataset(table(text, decimal="comma")))[0] == [1250]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]),
)
def test_grouped_digits_read_back(values, marks):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    codes, words = pd.DataFrame({"x": range(len(cells))}), pd.Series(cells, dtype="string[pyarrow]")
    found = parse_numbers(codes, words, "", ";", config("a.csv"))
    assert found["x"].tolist() == [float(f"{value:.2f}") for value in values]


@pytest.mark.parametrize(
    "cells",
    [["-0", "3", "9007199254740993"], ["0.1", "1e-320", "0.30000000000000004", "9.87654321e22"]],
    ids=["whole", "fractions"],
)
def test_numbers_are_the_same_bit_for_bit_whoever_parses_them(table, cells):
    """pandas parses the plain column, and the currency sign sends the other the slow way."""
    plain, priced = (
        table("x,kind\n" + "".join(f"{sign}{cell},{kind}\n" for cell in cells for kind in "aba"))
        for sign in ("", "$")
    )
    found = read_table(plain, Path(plain.path))
    values = np.concatenate([found.x, found.x_test]).ravel()
    assert {value.hex() for value in values} == {float(cell).hex() for cell in cells}
    assert identity(plain) == identity(priced)


def test_rows_are_numbered_as_an_editor_shows_them(table):
    text = "Flowers\n\n" + CLEAN.replace("far, west", "far\nwest").replace("\n3.5", "\n3.5x")
    with pytest.raises(UserError, match=r"'3\.5x' in row 8,"):
        load_dataset(table(text))


def test_a_sheets_error_is_refused_but_its_missing_value_is_filled(tmp_path):
    for name, cell in (("a.xlsx", "#DIV/0!"), ("b.xlsx", "#N/A")):
        FRAME.astype(object).replace(3.5, cell).to_excel(tmp_path / name, index=False)
    with pytest.raises(UserError, match="'#DIV/0!' in row 5, column 'size'"):
        load_dataset(config(tmp_path / "a.xlsx"))
    assert "1 empty cell in size filled" in load_dataset(config(tmp_path / "b.xlsx")).description


def test_empty_cells_get_the_stated_treatment(table):
    text = CLEAN.replace("3.5,10.125", "3.5,NA").replace("north,iris", "north,", 1)
    data = load_dataset(table(text))
    known = data.x[data.x[:, 0] != 3.5, 1]
    assert rows(data)[2][:2] == [3.5, known.quantile(0.5)]
    assert "1 row with no target left out" in data.description
    assert "1 empty cell in mass filled" in data.description
    assert len(rows(load_dataset(table(text, missing="drop")))) == 18
    with pytest.raises(UserError, match="row 2, column 'kind'"):
        load_dataset(table(text, missing="error"))


def test_a_category_of_the_test_set_alone_gets_no_column(table):
    size = load_dataset(table(CLEAN)).x_test[0, 0].item()
    frame = FRAME.assign(site=FRAME["site"].mask(FRAME["size"] == size, "moon"))
    data = load_dataset(table(frame.to_csv(index=False)))
    assert data.x_test[0, 2:].tolist() == [0, 0, 0]


def test_repeated_rows_stay_on_one_side(table):
    data = load_dataset(table(pd.concat([FRAME] * 3, ignore_index=True).to_csv()))
    assert len(data.x_test) == 12
    assert not set(data.x[:, 0].tolist()) & set(data.x_test[:, 0].tolist())


def test_columns_can_be_dropped_or_made_categories(table):
    data = load_dataset(table(CLEAN, drop=["SITE", "mass"], categorical=["size"]))
    assert data.input_shape == (16,) and (data.x.sum(1) == 1).all()


@pytest.mark.parametrize(
    ("values", "task", "expected"),
    [
        (np.arange(120) % 3, "auto", "classification"),
        (np.arange(120) % 3, "regression", "regression"),
        (np.arange(120) % 30, "auto", "classification"),
        (np.arange(120) % 30 + 18, "auto", "regression"),
        (np.arange(120) % 3 / 2, "auto", "regression"),
    ],
)
def test_the_task_follows_the_target(table, values, task, expected):
    text = pd.DataFrame({"x": range(120), "kind": values}).to_csv(index=False)
    assert load_dataset(table(text, task=task)).task == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN, {"target": "knid"}, "Did you mean 'kind'"),
        (SEMICOLONS, {"target": None}, "size, mass, site, kind"),
        (CLEAN, {"drop": ["sizes"]}, "data.drop.*Did you mean 'size'"),
        (CLEAN, {"task": "regression"}, "needs numbers"),
        (CLEAN, {"decimal": "comma"}, "row 2, column 'size'.*decimal mark"),
        (CLEAN.replace("\n3.5", "\nabout 3"), {}, "'about 3' in row 5, column 'size'"),
        (CLEAN.replace("\n3.5", "\n1e99"), {}, "row 5, column 'size'.*finite"),
        (CLEAN.replace("\n3.5", "\ninf"), {}, "'inf' in row 5, column 'size'"),
        (CLEAN.replace("\n3.5", "\n3\0.5"), {}, "row 5, column 'size'.*not a number"),
        (CLEAN.replace("\n3.5", "\n3,5"), {}, "Row 5 .* 5 cells"),
        (CLEAN.replace("\n3.5,", "\n"), {}, "Row 5 .* 3 cells"),
        (CLEAN.replace(".5,", ".5 cm,"), {}, "with a unit"),
        (CLEAN.replace("rose", "NA", 1), {}, "row 3.*class or a missing label"),
        (CLEAN.replace("mass", "size"), {}, "two columns named 'size'"),
        (CLEAN + '1,2,"north,iris\n', {}, "row 22.*quotation"),
        (CLEAN + "1,2,Total,\n", {}, "Row 22.*Total"),
        ("1,2,3,4\n" + CLEAN, {}, "above the header"),
        (CLEAN.replace("north", "süd").encode("cp1252"), {}, "UTF-8"),
        (CLEAN.replace("mass,", ""), {}, "Row 2 .* 4 cells.*row names"),
        ("id" + FRAME.to_csv().replace("site,", ""), {}, "Row 2 .* 5 cells"),
        ("size,kind\n", {}, "no rows"),
        ("", {}, "empty"),
    ],
    ids=range(22),
)
def test_a_table_that_cannot_be_trusted_is_explained(table, text, keys, message):
    with pytest.raises(UserError, match=message):
        load_dataset(table(text, **keys))
