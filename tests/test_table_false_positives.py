"""Valid tables that resemble corrupt ones keep every row."""

from pathlib import Path

import pytest

RUN = "run --algo cc --epochs 1 --set validation=0 --out run --data t.csv"
ROWS = "1,a\n2,b\n3,a|b\n" * 2


def get_output_ids(result):
    assert result.exit_code == 0, result.stderr
    return [line.partition(",")[0] for line in result.stdout.splitlines()[1:]]


@pytest.mark.parametrize(
    ("content", "options", "row_count"),
    [
        ("grade,x,candidates\nPoor,1,a\nGood,2,b\nAverage,3,\nAverage,4,\n", "", 4),
        ("site,x,candidates\nNorth,1,a\nSouth,2,b\nNet total,2,\n", "", 3),
        ("x,candidates\n1,10\n2,11\n3,11|1", "", 3),
        ("x,ann,bob\n1,rob,robin\n2,rob,robin\n3,wren,rob", "--set table.annotators=ann|bob", 3),
        (f'Survey, "spring\nx,candidates\n{ROWS}', "", 6),
    ],
)
def test_training_keeps_every_row(content, options, row_count, wsl):
    Path("t.csv").write_text(content)
    assert wsl(f"{RUN} {options}").exit_code == 0
    assert len(get_output_ids(wsl("labels run"))) == row_count


def test_words_in_text_columns_are_not_units(wsl):
    Path("t.csv").write_text("doors,seats,candidates\n" + "5more,more,a\n2,4,b\n" * 2)
    wsl(RUN, "--set", "table.text=doors|seats")
    Path("new.csv").write_text("doors,seats\n5more,more\n2,4\n")
    assert get_output_ids(wsl("predict run new.csv")) == ["0", "1"]


def test_model_predicts_training_table_with_mixed_date_formats(wsl):
    rows = "2024-03-14,a\n2024-03-15,b\n" * 2 + "14/03/2024,a\n"
    Path("t.csv").write_text(f"day,candidates\n{rows}")
    wsl(RUN)
    assert len(get_output_ids(wsl("predict run t.csv"))) == 5
