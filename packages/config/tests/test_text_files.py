import pytest

from tokenmill_config import ConfigError
from tokenmill_config.text_files import open_text, read_text

LINES = ['{"a": "héllo 🙂"}\n', "\n", '{"b": "日本語\u2028"}']


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, line_end):
    path = tmp_path / "file"
    path.write_bytes((mark + "".join(LINES).replace("\n", line_end)).encode(encoding))
    assert read_text(path) == "".join(LINES)
    with open_text(path) as file:
        assert list(file) == LINES


@pytest.mark.parametrize("text", ["你是助手。{{ x }}", "一\n", "é", "ÿþ", "🙂: 1", "a", "# é\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_may_begin_with_any_character(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_unmarked_utf_16_that_cannot_be_told_by_its_start_is_refused(tmp_path):
    (tmp_path / "file").write_bytes("你好 {{ x }}".encode("utf-16-le"))
    with pytest.raises(ConfigError, match="line 1: this is not UTF-8 text"):
        read_text(tmp_path / "file")


def test_an_empty_file_is_empty_text(tmp_path):
    (tmp_path / "file").touch()
    assert read_text(tmp_path / "file") == ""


def test_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "file").write_bytes("a\nb\ncafé\n".encode("cp1252"))
    with pytest.raises(ConfigError, match="line 3: this is not UTF-8 text"):
        read_text(tmp_path / "file")


def test_a_stream_can_go_on_past_a_bad_line(tmp_path):
    (tmp_path / "file").write_bytes(b"\xe9\ngood\n")
    with open_text(tmp_path / "file", errors="surrogateescape") as file:
        assert list(file) == ["\udce9\n", "good\n"]


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Is a directory"):
        open_text(tmp_path)


def test_a_tilde_is_a_home_folder_only_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").write_text("text")
    assert read_text("~/file") == "text"
    with pytest.raises(ConfigError, match="Cannot read ~file: No such file"):
        read_text("~file")
