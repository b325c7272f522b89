import csv
import io
import json
import tracemalloc
from itertools import count

import datasets
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steerwrap import mean_centred, read_pairs, read_texts
from tests import tiny
from tests.templates import chat

TEXTS = ["The café was open, at last.", 'She said "no"; he left – again.', "A naïve plan costs €5."]
RECORDS = [{"id": n, "Text": text} for n, text in enumerate(TEXTS)]


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


ROWS = [["id", "Text"], *enumerate(TEXTS)]
FILES = [
    ("a.txt", "\n\n".join(TEXTS)),
    ("a.TXT", "\r\n".join(TEXTS) + "\r\n"),
    ("a.json", json.dumps(TEXTS, ensure_ascii=False)),
    ("a.json", json.dumps({"version": 1, "data": RECORDS})),
    ("a.json", json.dumps({"id": [1, 2, 3], "text": TEXTS})),
    ("a.json", "\n".join(map(json.dumps, RECORDS))),
    ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ("a.json", "```json\n" + json.dumps([text.replace(" ", "\xa0") for text in TEXTS]) + "\n```\n"),
    ("a.csv", table(ROWS)),
    ("a.csv", "sep=;\n" + table(ROWS, delimiter=";")),
    ("a.csv", "My stories,\n,\n" + table(ROWS) + ",\n"),
    ("a.csv", "Exported stories\n" + table([["id", "review"], *ROWS[1:]], delimiter=";")),
    ("a.csv", "text\n" + "\n".join(TEXTS)),
    ("a.csv", table([["review"], *([text] for text in TEXTS)])),
    ("a.csv", table([["id", "kind", "review"], *([n, "story", text] for n, text in enumerate(TEXTS))])),
    ("a.csv", table([["Story text"], *([text] for text in TEXTS)])),
    ("a.csv", table([*ROWS, [3, "#N/A"], ["Total", 3]])),
    ("a.txt", table(ROWS, delimiter="\t")),
    ("a.tsv", table(ROWS, delimiter="\t")),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "content"), FILES, ids=range(len(FILES)))
def test_a_file_as_people_save_it_gives_the_same_texts(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_texts(tmp_path / name) == TEXTS


@given(
    st.lists(st.text('ab ,;"\t\né|', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table([["text", "n"], *([text, 1] for text in texts)], delimiter=separator).encode())
    assert read_texts(path) == texts


def test_tabs_with_no_quoting_keep_their_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n"Hello" she said\t1\nso "long\t0\n')
    assert read_texts(tmp_path / "a.tsv", column="sentence") == ['"Hello" she said', 'so "long']


def test_folders_parquet_and_named_columns(tmp_path):
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.txt").write_text(f"{text}\nMore.\n", encoding="utf-8")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints/0-checkpoint.txt").write_text("An older copy.")
    assert read_texts(tmp_path) == [f"{text}\nMore." for text in TEXTS]
    pyarrow.parquet.write_table(pyarrow.table({"Title": TEXTS[::-1], "plot": TEXTS}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet", column="PLOT") == TEXTS
    with pytest.raises(ValueError, match=r"\['Title', 'plot'\].*column="):
        read_texts(tmp_path / "a.parquet")


def test_a_named_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("Дракон спит под горой.".encode("cp1251"))
    with pytest.raises(ValueError, match="encoding="):
        read_texts(tmp_path / "a.txt", encoding="utf-8")
    assert read_texts(tmp_path / "a.txt", encoding="cp1251") == ["Дракон спит под горой."]


@pytest.mark.parametrize(
    "content", ["The café was open.\nShe didn’t go.".encode("mac_roman"), "It’s a café. ".encode() + b"Caf\xe9."]
)
def test_another_or_a_mixed_encoding_isnt_read_as_windows_1252(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match="encoding="):
        read_texts(tmp_path / "a.txt")


def test_chats_and_pairs(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    for line in (chat, {"messages": chat}, {"conversations": shared}):
        (tmp_path / "a.jsonl").write_text(json.dumps(line))
        assert read_texts(tmp_path / "a.jsonl") == [chat]
    files = {
        "a.txt": "I love it\tI hate it\n",
        "a.csv": "Negative;Positive\nI hate it;I love it\n",
        "b.txt": "Negative\tPositive\nI hate it\tI love it\n",
        "a.json": '[["I love it", "I hate it"]]',
        "a.jsonl": '{"chosen": "I love it", "rejected": "I hate it"}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert read_pairs(tmp_path / name) == [("I love it", "I hate it")]


def test_a_dataset_or_its_column_is_data():
    data = datasets.Dataset.from_list(RECORDS)
    vectors = [
        mean_centred(tiny.model(), tiny.tokenizer(), d, tiny.SENTENCES[:3], [1]) for d in (TEXTS, data, data["Text"])
    ]
    assert vectors[0] == vectors[1] == vectors[2]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n \n", "empty"),
        ("a.json", '["a", ', "line 1"),
        ("a.csv", "id,text\n1,one, two\n", "line 2 has more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "quote"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "It was a dark night.\nIt was cold.\n", "header"),
        ("a.csv", "Dragons fly high\nIt was a dark night.\n", "header"),
        ("a.csv", "sentence,stimulus\n0,The dragon burned it\n", "which of the columns"),
        ("a.csv", "id\n0\n1\n", "no header with a known column"),
        ("a.jsonl", '{"id": "7"}', "which of the columns"),
        ("a.xlsx", "PK", "kinds of file"),
        ("a.parquet", "not parquet", "Parquet"),
    ],
)
def test_a_bad_file_gets_a_message_naming_it_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_texts(tmp_path / name)


def write(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


HELLO = chat("Hi", "Hello")
CHINESE = ["龙在山下沉睡", "骑士在黄昏时出发"]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", f"text,date\n{CHINESE[0]},2024-01-02\n{CHINESE[1]},2024-01-03\n", {}, CHINESE),
        ("a.csv", f"编号;评论\n1;{CHINESE[0]}\n2;{CHINESE[1]}\n", {}, CHINESE),
        ("a.csv", "Timestamp,Write a story.\n1,The dragon burned it\n", {}, ["The dragon burned it"]),
        ("a.json", '[{"instruction": "Add", "input": "1+1", "output": "Two"}]', {}, [chat("Add\n\n1+1", "Two")]),
        ("a.jsonl", '{"system": "S", "prompt": "Hi", "completion": "Yo"}', {}, [chat("Hi", "Yo", system="S")]),
        ("a.csv", table([["messages"], [json.dumps(HELLO)], [repr(HELLO)]]), {}, [HELLO, HELLO]),
        ("a.json", '[[{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]]', {}, [HELLO[:1]]),
        ("a.csv", "text,label\nGood,1\nBad,0\nFine,1.0\n", {"label": 1}, ["Good", "Fine"]),
        ("a.csv", "text,label\nGood,1\nBad,0\n", {"column": "text"}, ["Good", "Bad"]),
        ("a.json", '{"train": ["a b"], "test": ["c d"]}', {"key": "test"}, ["c d"]),
        ("a.txt", "Smok leciał nad górami".encode("cp1250"), {}, ["Smok leciał nad górami"]),
        ("a.txt", "Cafe\u0301 noir", {}, ["Café noir"]),
        ("a.txt", "It fell as\nash.\n\nThe end\ncame.\n", {"paragraphs": True}, ["It fell as ash.", "The end came."]),
        ("a.csv", f"id,text\n1,{'a' * 200_000}\n", {}, ["a" * 200_000]),
    ],
    ids=count(),
)
def test_standard_shapes_are_read_and_arguments_settle_the_rest(tmp_path, name, content, options, expected):
    limit = csv.field_size_limit()
    assert read_texts(write(tmp_path, name, content), **options) == expected and csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "id,good,bad\n1,Yes,No\n", {"columns": ["Good", "bad"]}, [("Yes", "No")]),
        ("a.json", '{"good": ["Yes"], "bad": ["No"]}', {"columns": ["good", "bad"]}, [("Yes", "No")]),
        ("a.txt", "happy\tsad\nI won.\tI lost.\n", {"columns": ["happy", "sad"]}, [("I won.", "I lost.")]),
        ("a.txt", "love\thate\nkind\tcruel\n", {}, [("love", "hate"), ("kind", "cruel")]),
        ("a.txt", '"Well, ""yes"""\t"No, never"\n', {}, [('Well, "yes"', "No, never")]),
        ("a.csv", "text,label\nA,pos\nB,neg\nC,pos\n", {"labels": ["pos", "neg"]}, [("A", "B"), ("C", "B")]),
        ("a.csv", "instruction,chosen,rejected\nHi,Hello,No\n", {}, [(HELLO, chat("Hi", "No"))]),
        (
            "a.jsonl",
            '{"prompt": "The sky is", "chosen": "The sky is blue", "rejected": "The sky is red"}',
            {},
            [(chat("The sky is", " blue"), chat("The sky is", " red"))],
        ),
    ],
    ids=count(),
)
def test_pairs_in_every_shape(tmp_path, name, content, options, expected):
    assert read_pairs(write(tmp_path, name, content), **options) == expected


@pytest.mark.parametrize(
    ("read", "name", "content", "cause"),
    [
        (read_texts, "a.csv", "text,label\nA,pos\nB,neg\n", r"\['neg', 'pos'\].*label=.*labels=.*column="),
        (read_texts, "a.csv", "text,liked\nA,yes\nB,no\nC,no\n", "'liked' has several classes"),
        (read_texts, "a.txt", "I loved it\t1\nI hated it\t0\n", "header"),
        (read_texts, "a.txt", "It fell as\nash.\n\nThe end\ncame.\n", "paragraphs="),
        (read_texts, "a.json", '{"train": ["a b"], "test": ["c", "d"]}', r"\['train', 'test'\].*key="),
        (read_texts, "a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "hold pairs"),
        (read_texts, "a.json", '[[{"role": "user", "content": [{"type": "image"}]}]]', "isn't text"),
        (read_pairs, "a.txt", "I loved it\t1\nI hated it\t0\n", "numbers or labels"),
        (read_pairs, "a.txt", "happy\tsad\nI won.\tI lost.\n", "may be a header.*columns="),
        (read_pairs, "a.csv", "good,bad\nYes,No\n", "columns="),
        (read_pairs, "a.csv", "setting,chosen,rejected\nYou are late again.,Sorry,So?\n", "'setting' would be left"),
    ],
    ids=count(),
)
def test_what_is_ambiguous_gets_an_error_with_the_argument_to_pass(tmp_path, read, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path, name, content))


def test_records_in_memory_are_never_pooled_either():
    rows = ({"text": "A dragon slept", "label": int(number > 1500)} for number in range(2000))
    with pytest.raises(ValueError, match="several classes"):
        mean_centred(tiny.model(), tiny.tokenizer(), rows)


def test_a_folders_readme_is_never_its_data(tmp_path):
    write(tmp_path, "README.md", "# About"), write(tmp_path, "train.jsonl", '{"text": "A dragon"}')
    assert read_texts(tmp_path) == ["A dragon"]
    write(tmp_path, "test.jsonl", '{"text": "An elf"}')
    with pytest.raises(ValueError, match=r"test\.jsonl.*train\.jsonl"):
        read_texts(tmp_path)


def test_markdown_keeps_its_code_fences(tmp_path):
    page = "```sh\nls\n```\nThen:\n```\nrm a\n```"
    write(tmp_path, "a.md", page)
    assert read_texts(tmp_path) == [page]


def test_short_rows_under_a_wide_header_take_little_memory(tmp_path):
    path = write(tmp_path, "a.csv", table([["text", *(f"c{n}" for n in range(4000))], *[["A dragon"]] * 4000]))
    tracemalloc.start()
    try:
        assert read_texts(path) == ["A dragon"] * 4000 and tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
