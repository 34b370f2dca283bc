import pytest

from purgeline.warehouse.store.atomic import create_directory_atomically


def test_interrupted_write_leaves_no_directory(tmp_path):
    def write_and_interrupt():
        with create_directory_atomically(tmp_path / "block", tmp_path / "scratch") as temporary_directory:
            (temporary_directory / "partial").write_text("written")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [path.name for path in tmp_path.rglob("*")] == ["scratch"]


def test_first_of_two_concurrent_writers_to_finish_wins(tmp_path):
    with create_directory_atomically(tmp_path / "block", tmp_path / "scratch") as slow_directory:
        (slow_directory / "file").write_text("slow")
        with create_directory_atomically(tmp_path / "block", tmp_path / "scratch") as fast_directory:
            (fast_directory / "file").write_text("fast")
    assert (tmp_path / "block" / "file").read_text() == "fast"
