import json
from pathlib import Path

import pytest

from autograd_clinic.cli.errors import CommandError
from helpers.course.copies import RECORD, Status, copy_notebooks

NAME = "01_lesson.ipynb"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / NAME).write_text("first")
    return tmp_path / "notebooks"


@pytest.fixture
def folder(tmp_path, source):
    folder = tmp_path / "mes leçons" / "2"
    assert copy_notebooks(source, folder) == {NAME: Status.COPIED}
    return folder


@pytest.mark.parametrize(
    ("course", "learner", "status", "result"),
    [
        ("first", "first", Status.CURRENT, "first"),
        ("second", "first", Status.REFRESHED, "second"),
        ("first", "my answers", Status.EDITED, "my answers"),
        ("second", "my answers", Status.BEHIND, "my answers"),
    ],
)
def test_only_untouched_copies_are_refreshed(source, folder, course, learner, status, result):
    (source / NAME).write_text(course)
    (folder / NAME).write_text(learner)
    assert copy_notebooks(source, folder) == {NAME: status}
    copy_notebooks(source, folder)
    assert (folder / NAME).read_text() == result


def test_renaming_an_edited_copy_brings_the_new_version(source, folder):
    (source / NAME).write_text("second")
    (folder / NAME).write_text("my answers")
    (folder / NAME).rename(folder / "mine.ipynb")
    copy_notebooks(source, folder)
    assert (folder / NAME).read_text() == "second"
    assert (folder / "mine.ipynb").read_text() == "my answers"


def test_the_record_keeps_its_documented_format(folder):
    first = "a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e"
    assert json.loads((folder / RECORD).read_text()) == {"version": 1, "notebooks": {NAME: first}}


@pytest.mark.parametrize(
    "damage", [None, b"", b"\xff{", b"[]", b'{"version": "1"}', b'{"version": 1, "notebooks": [1]}']
)
def test_a_lost_or_damaged_record_loses_nothing(source, folder, damage):
    (folder / NAME).write_text("my answers")
    (folder / RECORD).unlink()
    if damage is not None:
        (folder / RECORD).write_bytes(damage)
    for _ in range(2):
        assert copy_notebooks(source, folder) == {NAME: Status.UNKNOWN}
    assert (folder / NAME).read_text() == "my answers"


def test_a_lost_record_is_rebuilt_from_untouched_copies(source, folder):
    (folder / RECORD).unlink()
    copy_notebooks(source, folder)
    (source / NAME).write_text("second")
    assert copy_notebooks(source, folder) == {NAME: Status.REFRESHED}


def test_a_record_from_a_newer_course_is_left_alone(source, folder):
    (folder / RECORD).write_text('{"version": 2}')
    with pytest.raises(CommandError, match="newer version"):
        copy_notebooks(source, folder)
    assert (folder / RECORD).read_text() == '{"version": 2}'


def test_a_failed_write_leaves_the_old_copy_whole(source, folder, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    (source / NAME).write_text("second")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(CommandError, match="No space left"):
        copy_notebooks(source, folder)
    assert (folder / NAME).read_text() == "first"
    assert {path.name for path in folder.iterdir()} == {NAME, RECORD}


def test_the_source_folder_is_refused(source):
    with pytest.raises(CommandError, match="originals"):
        copy_notebooks(source, Path(source, "..", "notebooks"))
    assert [path.name for path in source.iterdir()] == [NAME]


def test_a_file_is_refused_as_the_folder(source, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(CommandError, match="notes"):
        copy_notebooks(source, tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
