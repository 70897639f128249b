import io
import json
from pathlib import Path

import pytest

from foredraft.measuring.prompts import read_prompts
from foredraft_runtime.core.errors import ForedraftError

TEXTS = ["Café, s'il vous plaît", "Fix this; now"]
ROWS = [{"prompt": text} for text in TEXTS]


def read(tmp_path, name, content, column=None, encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return read_prompts(path, column)


def texts(prompts):
    return [prompt.messages[-1]["content"] for prompt in prompts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "{0}\n\n{1}\n"),
        ("a.txt", "id\tprompt\n1\t{0}\n2\t{1}"),
        ("a.csv", "prompt\n{0}\n{1}\n"),
        ("a.csv", 'id, Prompt \n1, "{0}" \n,\n2,{1}\n'),
        ("a.CSV", 'sep=;\nPrompts;\n\nid;question\n1;{0}\n2;"{1}"\n'),
        ("a.csv", "```csv\nprompt\n{0}\n{1}\n```\n"),
        ("a.jsonl", '{{"prompt": "{0}"}}\n\n{{"turns": ["{1}", "And again"]}}\n'),
        ("a.jsonl", '{{"body": {{"messages": [{{"role": "User", "content": "{0}"}}]}}}},\n"{1}"'),
        ("a.json", '[\n  "{0}",\n  {{"Prompt": "{1}"}}\n]'),
        ("prompts", '{{"prompts": ["{0}", "{1}"]}}'),
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, content, newline, encoding):
    prompts = read(tmp_path, name, content.format(*TEXTS).replace("\n", newline), encoding=encoding)
    assert [prompt.messages for prompt in prompts] == [[{"role": "user", "content": t}] for t in TEXTS]


def test_ids_system_prompts_and_long_cells_are_kept(tmp_path):
    long = "x\n" * 100_000 + "y"
    first, second = read(tmp_path, "a.csv", f'id,system,text\n007,Be brief,"{long}"\n,,Hi\n')
    assert (first.id, second.id) == ("007", "2")
    assert first.messages == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": long}]


def test_text_that_only_resembles_a_table_stays_text(tmp_path):
    assert texts(read(tmp_path, "a.txt", "Define, text\n[1] is what?")) == ["Define, text", "[1] is what?"]


@pytest.mark.parametrize("first", ["question", "text", "id,prompt"])
def test_the_first_line_of_a_txt_file_is_a_prompt(tmp_path, first, caplog):
    assert texts(read(tmp_path, "a.txt", f"{first}\nWhy?\n")) == [first, "Why?"]
    assert "rename it to `.csv`" in caplog.text


@pytest.mark.parametrize("text", ["ÀÉÎÕÜ", "é", "→←±§¶ é", "😀😀", "a\x1b[31m é", "日本語", "Привет"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unusual_text_is_never_taken_for_another_encoding(tmp_path, text, encoding):
    assert texts(read(tmp_path, "a.txt", text, encoding=encoding)) == [text]


def test_utf8_that_names_another_encoding_stays_utf8(tmp_path):
    text = "Fix <meta charset=windows-1252> on the café's page"
    assert texts(read(tmp_path, "a.txt", text)) == [text]


def test_ascii_full_of_code_is_read_without_a_warning(caplog):
    assert len(read_prompts(Path(__file__).parents[2] / "benchmarks/prompts/short-edits.jsonl")) == 16
    assert not caplog.text


def test_a_guessed_encoding_is_reported(tmp_path, caplog):
    assert texts(read(tmp_path, "a.txt", "Café?", encoding="cp1252")) == ["Café?"]
    assert "is not UTF-8, and was read as cp1252" in caplog.text


def test_rules_part_prompts_of_several_lines(tmp_path):
    assert texts(read(tmp_path, "a.txt", "Fix:\n\n  x = 1\n---\nHi\n")) == ["Fix:\n\n  x = 1", "Hi"]


def test_a_named_column_wins(tmp_path):
    assert texts(read(tmp_path, "a.csv", "prompt,Die Frage\na,b\n", column="die frage")) == ["b"]


def test_an_empty_prompt_is_reported(tmp_path, caplog):
    assert texts(read(tmp_path, "a.csv", "id,prompt\n1,\n2,b\n")) == ["b"]
    assert "skipped line 2" in caplog.text


def test_standard_input(monkeypatch):
    data = "\n".join(map(json.dumps, ROWS)).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert texts(read_prompts("-")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "holds no prompts"),
        ("a.csv", "id,frage\n1,x\n", "no column is named `prompt`"),
        ("a.csv", "id,prompt\n1,one, two\n", "line 2 has 3 cells"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2 is not valid CSV"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \'b\'}\n', "line 2, column 12"),
        ("a.jsonl", '{"prompt": "a"}\n{"frage": "b"}\n', "line 2 has no `prompt` field, only: frage"),
        ("a.jsonl", '{"prompt": {"a": 1}}', "neither text nor a list of messages"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.txt", "é\n".encode() + b"\xe9\n", "line 2 is not valid text"),
    ],
)
def test_a_faulty_file_is_named_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ForedraftError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)
