"""Exports and gradebooks in the forms that Gradescope, Canvas and Moodle write. All are made up."""

import csv
import io

import pytest

from batchers.tutorials.grade.errors import InputError
from batchers.tutorials.grade.gradebook import read_gradebook
from batchers.tutorials.grade.gradebook_update import update_gradebook
from batchers.tutorials.grade.gradescope import read_submitters
from batchers.tutorials.grade.grading import Result
from batchers.tutorials.grade.reporting import write_reports
from batchers.tutorials.grade.students import Student
from batchers.tutorials.grade.submissions import find_files

from .test_grading import LESSONS, grade, hand_in
from .test_grading_files import FLAWED, GOOD, owners, zipped

METADATA = """---
submission_11:
  :submitters:
  - :name: Ana Lee
    :sid: '0123'
    :email: ana@example.edu
  - :name: Zoë Roy
    :sid:
    :email: Zoe@example.edu
  :created_at: !ruby/object:ActiveSupport::TimeWithZone
    utc: &1 2026-02-03 10:15:00.000000000 Z
    time: *1
  :results:
    output: |
      ...
  :history: []
...
submission_12:
  :submitters:
  - :name: No
    :sid: 0777
    :email: no@example.edu
"""
CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Notes,Lab 1 (901),Lab 10 (902),Final Score (2026)
,,,,,,Manual Posting,,
    Points Possible,,,,,,10.00,5.00,(read only)
"Lee, Ana",4711,0123,alee,"1,2","two
lines, ""quoted"" too",,4.50,90.00
"Lee, Ana",4712,0124,alee2,007,=1+1,1.00,,10.00
"Roy, Zoë",4713,,zoe@example.edu,007,,,,
"Ng, Bo",4714,0777,bng,007,,EX,,
"""
WORKSHEET = """\
Identifier,Full name,Email address,Group,Grade,Maximum Grade,Grade can be changed,Feedback comments
Participant 41,Ana O'Lee,ana@example.edu,Red,,100.00,Yes,- good
Participant 42,Zoë Roy,zoe@example.edu,Red,,100.00,Yes,
Participant 43,Bo Ng,bo@example.edu,Blue,,100.00,No,
"""
EXPORT = """\
First name,Last name,ID number,Email address,Assignment: Lab 1 (Real),Course total (Real)
Ana,Lee,0123,ana@example.edu,-,-
Ana,Lee,0124,ana2@example.edu,-,-
Zoë,Roy,,zoe@example.edu,-,-
"""


def cells(text, separator=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


def filled(tmp_path, content, totals, column=None):
    (tmp_path / "book.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return update_gradebook(read_gradebook(tmp_path / "book.csv", column), totals, out_of=3)


def changes(before, after, separator=","):
    """The cells that differ, by their row and column."""
    pairs = zip(cells(before, separator), cells(after, separator), strict=True)
    return {
        (i, j): new
        for i, rows in enumerate(pairs)
        for j, (old, new) in enumerate(zip(*rows, strict=True))
        if old != new
    }


def test_a_gradescope_export_fills_a_canvas_gradebook(tmp_path):
    files = {
        "submission_metadata.yml": METADATA,
        "submission_11/hw/a.ipynb": FLAWED,
        "submission_12/a.ipynb": GOOD,
        "submission_12/submission_metadata.yml": "a student's: [",
        "submission_13/a.ipynb": GOOD,
    }
    export = zipped({f"assignment_5_export/{name}": content for name, content in files.items()})
    hand_in(tmp_path, {"submissions.zip": export, "book.csv": CANVAS.encode()})
    flags = "--gradebook", str(tmp_path / "book.csv"), "--column", "lab 1"
    rows, summary = grade(tmp_path / "submissions.zip", *flags)
    assert {name: (row["id"], row["total"]) for name, row in rows.items()} == {
        "Ana Lee (0123)": ("'0123", "2"),
        "Zoë Roy (Zoe@example.edu)": ("Zoe@example.edu", "2"),
        "No (0777)": ("'0777", "3"),
        "submission_13": ("", "3"),
    }
    written = (tmp_path / "out/gradebook.csv").read_bytes().decode()
    assert changes(CANVAS, written) == {(3, 6): "6.67", (5, 6): "6.67"}
    assert (tmp_path / "book.csv").read_bytes() == CANVAS.encode()
    for words in ["scaled from 3 to 10", "'EX', which was kept", "submission_13: has no row"]:
        assert words in summary
    assert "left as they were\n  row 5, Lee, Ana (4712)" in summary


@pytest.mark.parametrize("text", ["a: [", "- a", "", "submission_1: {}", "a:\n :submitters: [{}]"])
def test_damaged_metadata_stops_the_grading(tmp_path, text):
    hand_in(tmp_path, {"submission_metadata.yml": text.encode(), "submission_1/a.ipynb": GOOD})
    with pytest.raises(InputError, match=r"(?s)submission_metadata\.yml.*Gradescope again"):
        read_submitters(list(find_files(tmp_path)))


def test_only_an_exports_folders_are_submissions(tmp_path):
    paths = ["ana/submission_1/a.ipynb", "bo/submission_metadata.yml"]
    hand_in(tmp_path, dict.fromkeys([*paths, "assignment_5_export/submission_2/a.ipynb"], b"["))
    assert read_submitters(list(find_files(tmp_path))) == {
        ("assignment_5_export", "submission_2"): (Student("submission_2"),)
    }


def test_the_id_has_the_last_column_and_stays_text(tmp_path):
    ids = {"4711": "4711", "007": "'007", "=1+1": "'=1+1", "1" * 16: "'" + "1" * 16, "s1": "s1"}
    students = [Student("Ana (4711)"), *(Student("Ana", id_, "Canvas") for id_ in ids)]
    write_reports([Result("a", (each,), problem="b") for each in students], [], None, tmp_path)
    headings, *rows = cells((tmp_path / "grades.csv").read_text("utf-8-sig"))
    assert headings == ["student", "total", "out_of", "feedback", "id"]
    assert sorted(row[-1] for row in rows) == sorted(ids.values())


def test_canvas_tells_namesakes_apart_and_reports_a_replaced_grade(tmp_path):
    totals = {Student("leeana", "4711", "Canvas"): 0, Student("leeana", "4712", "Canvas"): 3}
    totals[Student("royzoe", "4713", "Canvas")] = None
    result = filled(tmp_path, CANVAS, totals, "Lab 1 (901)")
    assert changes(CANVAS, result.content.decode()) == {(3, 6): "0", (4, 6): "10"}
    assert result.lists["Earlier grades that were replaced"] == [
        "row 5, Lee, Ana (4712): 1.00 is now 10"
    ]


def moodle(name, id_):
    return Student(name, id_, "Moodle")


@pytest.mark.parametrize(
    ("book", "students", "rows", "words"),
    [
        (WORKSHEET, [moodle("Ana OLee", "41"), moodle("Red-Zoë Roy", "42")], {1, 2}, ""),
        (WORKSHEET, [moodle("Red", "43")], {1, 2}, ""),
        (WORKSHEET, [moodle("Green", "41")], set(), "has no row"),
        (WORKSHEET, [moodle("Red", "7"), moodle("Red", "8")], set(), "be Red (7) or Red (8)"),
        (WORKSHEET, [moodle("Bo Ng", "43")], set(), "cannot be changed"),
        ("Identifier,Grade\nParticipant 41,\n", [moodle("Participant", "41")], {1}, ""),
        (WORKSHEET, [Student("Ana OLee (41)"), Student("Zoë Roy (41)")], {1}, "has no row"),
        (WORKSHEET, [Student("Red (7)")], {1, 2}, ""),
        (
            "Identifier,Full name,Group,Grade\nParticipant 7,李明,A,\n",
            [moodle("B", "7")],
            set(),
            "no",
        ),
        ("Identifier,Group,Grade\nParticipant 7,A,\n", [moodle("B", "7")], set(), "no row"),
        (EXPORT, [moodle("Ana Lee", "41"), moodle("Zoë Roy", "42")], {3}, "row 2, Ana Lee (ana@"),
        (EXPORT, [Student("roy_zoë"), Student("ANA2@example.edu"), Student("0123")], {1, 2, 3}, ""),
        (EXPORT, [Student("Zoë Roy"), Student("zoe@example.edu")], set(), "could be Zoë Roy or"),
        (EXPORT, [Student("Zoë"), Student("123")], set(), "has no row"),
        (EXPORT, [Student("Zoë Roy", "0123", "Gradescope", "zoe@example.edu")], set(), "or row 4"),
    ],
)
def test_a_grade_is_entered_only_where_there_is_no_doubt(tmp_path, book, students, rows, words):
    result = filled(tmp_path, book, dict.fromkeys(students, 2))
    grade_ = "66.67" if book is WORKSHEET else "2"
    entered = {i: new for (i, _), new in changes(book, result.content.decode()).items()}
    assert entered == dict.fromkeys(rows, grade_)
    left = "\n".join(result.lists["Students who were not entered in the gradebook"])
    assert words in left and bool(words) == bool(left)


@pytest.mark.parametrize(
    ("encoding", "separator", "maximum", "entered"),
    [
        ("utf-8-sig", ",", "100", "66.67"),  # Excel's "CSV UTF-8"
        ("utf-8-sig", ";", "12,5", "8,33"),  # the same in Germany
        ("cp1252", ",", "100", "66.67"),  # Excel's plain "CSV"
        ("utf-8", "\t", "100.00", "66.67"),
        ("utf-8", ";", "100.00", "66.67"),
    ],
)
def test_a_gradebook_keeps_the_form_it_was_saved_in(
    tmp_path, encoding, separator, maximum, entered
):
    rows = [[cell.replace("100.00", maximum) for cell in row] + [""] for row in cells(WORKSHEET)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([*rows, [""] * 9])
    content = text.getvalue().encode(encoding)
    result = filled(tmp_path, content, {moodle("Zoë Roy", "42"): 2})
    start = f"zoe@example.edu{separator}Red{separator}".encode()
    assert result.content == content.replace(start, start + entered.encode())


@pytest.mark.parametrize(
    ("content", "column", "words"),
    [
        (CANVAS, None, r"2 columns of grades.*\n  Lab 1 \(901\)\n  Lab 10 \(902\)$"),
        (CANVAS, "Lab", "no columns of grades named 'Lab'"),
        (CANVAS.replace("Lab 10", "Lab 1"), "Lab 1", "2 columns of grades named"),
        (CANVAS.replace("10.00,5", "0.00,5"), "Lab 1", "row 3: .* maximum '0.00'"),
        (CANVAS.replace("10.00,5", '"1,000",5'), "Lab 1", "maximum '1,000'"),
        (CANVAS.replace("4712", "4.71E+03"), "Lab 1", "row 5: a spreadsheet has rounded the ID"),
        (CANVAS.replace("Points Possible", ""), "Lab 1", "0 rows"),
        (CANVAS.replace('"Ng, Bo"', '"Ng, Bo'), "Lab 1", "row 7"),
        (WORKSHEET.replace("- good", "good, Ana"), None, "row 2: more cells than headings"),
        (WORKSHEET.replace("100.00,No", ",No"), None, "row 4: .* maximum ''"),
        (WORKSHEET.replace("Maximum Grade", "Scale"), None, "on a scale"),
        (WORKSHEET.replace("Group", "Grade"), None, "two columns 'Grade'"),
        (WORKSHEET.replace("Identifier", "Kennung"), None, "English headings"),
        (WORKSHEET.encode("utf-16"), None, "CSV UTF-8"),
        (EXPORT.replace("1 (Real)", "1 (Letter)"), None, "no column of grades"),
        (zipped({"xl/workbook.xml": "a,b"}), None, "not a CSV file"),
        ("", None, "not a CSV file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_gradebook_that_cannot_be_filled_is_explained(tmp_path, content, column, words):
    with pytest.raises(InputError, match=words):
        filled(tmp_path, content, {}, column)


@pytest.mark.parametrize(
    ("groups", "folder", "rows"),
    [
        (["Lab 1 Group 2", "Lab 2 Group 1"], "Lab 1 Group 2", {1}),
        (["Lab 1 Group 2", "Lab 2 Group 1"], "Lab 2 Group 1", {2}),
        (["Red Blue", "Blue Red", "Red Blue"], "Red Blue", {1, 3}),
        (["A.1", "A-1", "a-1", "A 1"], "A-1", {2}),
        (["R&D: team_1/2", "RD"], "RD team 12", {1}),
        (["1/2", "12"], "12", set()),  # Moodle gives both the same folder
    ],
)
def test_a_moodle_group_gets_only_its_own_marks(tmp_path, groups, folder, rows):
    lines = [f"Participant {n},Student {n},{group}," for n, group in enumerate(groups)]
    book = "\n".join(["Identifier,Full name,Group,Grade", *lines])
    result = filled(tmp_path, book, {moodle(folder, "1"): 2})
    assert changes(book, result.content.decode()) == {(row, 3): "2" for row in rows}


IDS = """\
Student,ID,Lab 1 (901)
Points Possible,,3
"Lee, Ana",57,
"Roy, Zoë",2045,
"Ng, Bo",20481234,
"Wu, Al",101,
"Orr, Cy",4711,
"Paz, Di",2025,
"""


@pytest.mark.parametrize(
    ("path", "student"),
    [
        ("leeana_57_9_a.ipynb", "leeana (57)"),
        ("royzoë_LATE_2045_880123_a.ipynb", "royzoë (2045)"),
        ("pazdi_2025_880123_a.ipynb", "pazdi (2025)"),
        ("leeana_57_2045_880123_a.ipynb", "leeana (57)"),
        ("team_101_57_900_a.ipynb", "team_101 (57)"),
        ("team_2026_4711_880123_a.ipynb", "team_2026 (4711)"),
        ("team_101_999_880123_a.ipynb", "team_101 (999)"),  # who has left the course
        ("red_101_880123_10_actors.ipynb", "red (101)"),
        ("Ana Lee/ngbo_20481234_880123_a.ipynb", "Ana Lee"),
    ],
)
def test_canvass_gradebook_says_which_number_is_the_user(tmp_path, path, student):
    (tmp_path / "book.csv").write_text(IDS, "utf-8")
    assert owners([path], read_gradebook(tmp_path / "book.csv", None)) == [student]


def test_canvass_ids_of_any_length_and_a_group_get_their_marks(tmp_path):
    files = {
        "leeana_57_880121_a.ipynb": GOOD,
        "royzoë_2045_880122_a.ipynb": FLAWED,
        "ngbo_20481234_880123_a.ipynb": GOOD,
        "team_101_4711_880124_a.ipynb": FLAWED,
        "pazdi (2025)/late.ipynb": GOOD,
    }
    hand_in(tmp_path, {"class.zip": zipped(files), "book.csv": IDS.encode()})
    _, summary = grade(tmp_path / "class.zip", "--gradebook", str(tmp_path / "book.csv"))
    written = cells((tmp_path / "out/gradebook.csv").read_text("utf-8"))
    assert [row[2] for row in written[2:]] == ["3", "2", "3", "", "2", "3"]
    assert "other members\n  team_101 (4711): entered in row 7" in summary


def test_ids_that_were_saved_as_decimals_are_found(tmp_path):
    book = CANVAS.replace("4711,", "4711.0,").replace("0124", "124.0")
    result = filled(tmp_path, book, {Student("a", "4711", "Canvas"): 3, Student("124"): 0}, "Lab 1")
    assert changes(book, result.content.decode()) == {(3, 6): "10", (4, 6): "0"}


def test_a_students_own_metadata_is_not_read():
    paths = [
        f"Ana_41_assignsubmission_file/{n}" for n in ("submission_metadata.yml", "submission_1/a")
    ]
    assert owners(paths) == ["", "Ana (41)"]


def test_one_students_extra_lesson_lowers_nobodys_grade(tmp_path):
    files = {
        "Zoë Roy/a.ipynb": GOOD,
        "0123/a.ipynb": GOOD,
        "0123/b.ipynb": LESSONS["05"].read_bytes(),
    }
    hand_in(tmp_path, {"class.zip": zipped(files), "book.csv": EXPORT.encode()})
    with pytest.raises(SystemExit, match=r"00 by 2, 05 by 1\..*--lessons"):
        grade(tmp_path / "class.zip", "--gradebook", str(tmp_path / "book.csv"))


def test_another_classs_gradebook_is_refused_before_any_grading(tmp_path, capsys):
    files = {"class/Al Wu_9_assignsubmission_file/a.ipynb": GOOD, "book.csv": WORKSHEET.encode()}
    with pytest.raises(SystemExit, match=r"None of the students, such as Al Wu \(9\)"):
        grade(hand_in(tmp_path, files) / "class", "--gradebook", str(tmp_path / "book.csv"))
    assert not capsys.readouterr().out
