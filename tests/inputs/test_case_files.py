import base64
import csv
import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.cases.assets import SPEECH
from harness.cases.files.case_files import read_cases
from harness.cases.files.rows import with_marks
from harness.core.case import IMAGE_MARK, Case, Picture, Turn
from harness.core.errors import InputError


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a.png", "b.png", "img/c.png", "x, y.png"):
        Image.new("RGB", (2, 2)).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:44])

    def read(text, name="cases.jsonl", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return read_cases(tmp_path / name)

    return read


def brief(case):
    return " / ".join(f"{t.role}: {t.text}" for t in case.turns), "".join(p.name for p in case.images)


def user(*parts):
    return {"role": "user", "content": list(parts)}


def url(address):
    return {"type": "image_url", "image_url": {"url": address, "detail": "low"}}


@pytest.mark.parametrize(
    ("row", "text", "images"),
    [
        (" Hi ", "user:  Hi ", ""),
        ({"prompt": "Hi", "image": None, "category": "chat", "prompt_id": 3}, "user: Hi", ""),
        ({"image": "a.png"}, "user: <image>", "a"),
        ({"prompt": "Hi", "images": ["b.png", "img\\c.png"]}, "user: <image><image>Hi", "bc"),
        ({"question": "Hi", "image_10": "a.png", "image_2": "b.png"}, "user: <image><image>Hi", "ba"),
        ({"prompt": "Is <image> red?", "image": "x, y.png"}, "user: Is <image> red?", "x, y"),
        ({"system": "S", "prompt": "2+2?", "answer": 4}, "system: S / user: 2+2? / assistant: 4", ""),
        ({"prompt": "Hi", "_mask": "gone.png"}, "user: Hi", ""),
        ({"messages": [user("A", {"type": "text", "text": "B"}, url("b.png"))]}, "user: A\nB<image>", "b"),
        (
            {"messages": [user(url("b.png"), {"type": "image"})], "image": "a.png"},
            "user: <image><image>",
            "ba",
        ),
        (
            {"custom_id": "r", "url": "/v1/chat/completions", "body": {"messages": [user("Hi")]}},
            "user: Hi",
            "",
        ),
        (
            {"messages": [{"role": "system", "content": "S"}, user("A"), user("B")], "image": "a.png"},
            "system: S / user: <image>A / user: B",
            "a",
        ),
        (
            {
                "image": "a.png",
                "conversations": [{"from": "human", "value": "A\n<image>"}, {"from": "gpt", "value": "B"}],
            },
            "user: A\n<image> / assistant: B",
            "a",
        ),
    ],
)
def test_row_forms(read, row, text, images):
    [case] = read(json.dumps(row))
    assert brief(case) == (text, images)


def test_optional_fields(read):
    [case] = read(json.dumps({"id": 7, "audio": str(SPEECH), "stop": "\n", "max_tokens": 5}))
    assert case == Case("7", (Turn("user", ""),), audio=SPEECH, stop=("\n",), max_tokens=5)


def test_data_urls(read, tmp_path):
    data = (tmp_path / "a.png").read_bytes() + bytes(200_000)
    address = "data:image/png;base64," + base64.b64encode(data).decode()
    limit = csv.field_size_limit()
    assert read(json.dumps({"messages": [user(url(address))]}))[0].images[0].source == data
    assert read(f'prompt,image\nHi,"{address}"', "a.csv")[0].images[0].source == data
    assert csv.field_size_limit() == limit


def test_names_are_distinct(read):
    cases = read('\n"A"\n["B", "C"]\n{"prompt": "D", "id": "x"}\n{"prompt": "E", "id": "x"}')
    assert [case.name for case in cases] == [
        "cases.jsonl:2",
        "cases.jsonl:3",
        "cases.jsonl:3 #2",
        "x",
        "x #2",
    ]


ROWS = [{"prompt": "Café, “noir”?", "image": "img/c.png", "max_tokens": 4}, {"prompt": "Two\nlines"}]
TABLE = 'prompt,image,max_tokens\n"Café, “noir”?",img/c.png,4\n"Two\nlines",,\n'
SEMICOLONS = ' Prompt ;IMAGE;Max Tokens;\nCafé, “noir”?;img\\c.png;4.0;\n;;;\n\n"Two\nlines"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"cases": ROWS})),
        ("a.txt", json.dumps(ROWS)),
        ("a.csv", TABLE),
        ("a.csv", "Images\nExported on Monday, by me\n\n" + TABLE),
        ("a.csv", f"```csv\n{TABLE}```\n"),
        ("a.CSV", SEMICOLONS.replace("4.0", "4.0E+00")),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.tsv", SEMICOLONS.replace(";", "\t")),
        ("a.txt", SEMICOLONS.replace(";", "\t")),
    ],
    ids=range(11),
)
def test_however_a_file_was_saved_it_gives_the_same_cases(read, tmp_path, name, text, encoding):
    picture = Picture("c", tmp_path / "img/c.png")
    expected = [
        Case("", (Turn("user", "<image>Café, “noir”?"),), (picture,), max_tokens=4),
        Case("", (Turn("user", "Two\nlines"),)),
    ]
    for saved in (text, text.replace("\n", "\r\n")):
        assert [replace(case, name="") for case in read(saved, name, encoding)] == expected


@pytest.mark.parametrize(
    "cell", ["a.png; b.png", "a.png|b.png", "['a.png', 'b.png']", '[""a.png"", ""b.png""]']
)
def test_a_cell_can_list_images(read, cell):
    assert brief(read(f',prompt,images\n0,Hi,"{cell}"', "a.csv")[0]) == ("user: <image><image>Hi", "ab")


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "prompt\n")])
def test_one_prompt_a_line(read, name, header):
    cases = read(header + "Text, please; now\n\n[1] A\u2028B\n", name)
    assert [case.turns[0].text for case in cases] == ["Text, please; now", "[1] A\u2028B"]


def test_a_prompt_that_names_fields_is_no_header(read):
    assert len(read("Hi\nName, image, or text: which comes first?\nBye", "a.txt")) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "Hi"', "Invalid JSON"),
        ('{"prompt": "A", "prompt": "B"}', "twice"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        pytest.param('{"a":' * 65 + "1" + "}" * 65, "nested over 64", id="deep"),
        pytest.param("[" * 100_000, "nested over 64", id="very deep"),
        (3, "must be a prompt or an object"),
        ({"prompt": " "}, "no prompt"),
        ({"prompt": ["Hi"]}, "valid string"),
        ({"prompt": "A", "question": "B"}, "same field"),
        ({"prompt": "A", "messages": [user("B")]}, "both"),
        ({"promt": "Hi", "image": "a.png"}, "Did you mean 'prompt'"),
        ({"query": "Hi", "image": "a.png"}, "If 'query' is the prompt"),
        ({"prompt": "Hi", "photo": "a.png"}, "'photo' names a media file"),
        ({"prompt": "Hi", "context": "A"}, "not supported"),
        ({"prompt": "Hi", "max_tokens": 0}, "max_tokens is 0"),
        ({"prompt": "Hi", "max_tokens": True}, "max_tokens"),
        ({"prompt": "Hi", "stop": [""]}, r"stop\[0\]"),
        ({"prompt": "<image>"}, "1 <image> mark for 0 images"),
        ({"prompt": "<image>", "images": ["a.png", "b.png"]}, "1 <image> mark for 2 images"),
        ({"image": "gone.png"}, "'gone.png' does not exist"),
        ({"image": "x" * 5000}, "does not exist"),
        ({"image": "cut.png"}, "truncated"),
        ({"audio": "a.png"}, "not audio"),
        ({"image": "data:image/png;base64,!!"}, "not valid base64"),
        ({"image": "data:image/png;base64,aGVsbG8="}, "not an image"),
        ({"messages": [user(url("https://example.invalid/a.png"))]}, "never fetched"),
        ({"messages": [user({"type": "input_audio"})]}, r"messages\[0\].content\[0\].type"),
        ({"messages": [user({"type": "text", "content": "Hi"})]}, "needs 'text'"),
        ({"messages": [user("Hi") | {"images": ["abc"]}]}, "not read here"),
        ({"messages": [{"role": "user"}]}, "content is missing"),
        ({"conversations": [{"from": "gpt", "value": "A"}]}, "no turn from the user"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(read, row, message):
    with pytest.raises(InputError, match=f"cases.jsonl, line 3: .*{message}"):
        read(f'"Hi"\n\n{row if isinstance(row, str) else json.dumps(row)}\n')


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", " \n", "no cases"),
        ("a.json", "[]", "no cases"),
        ("a.json", '[\n"A",\n{\n"image": "gone.png"}]', "line 3: Image"),
        ("a.json", '["A", {}]', "line 1, row 2"),
        ("a.json", '["A",\n"B"', "line 2: Invalid JSON"),
        ("a.csv", "prompt,image\n", "no cases"),
        ("a.csv", "Hi,a.png\n", "No header"),
        ("a.csv", "prompt,image,image\nA,a.png,b.png", "twice"),
        ("a.csv", 'Title\nprompt,image\n"A\nB",\nC, D,a.png', "line 5: Column 3"),
        ("a.csv", 'prompt,image\n"A,a.png\nB,b.png', "line 2: A quote is not closed"),
        ("a.txt", b"PK\3\4\0\0 and so on", "not text"),
        ("a.yaml", "- prompt: Hi", "Save it as JSON Lines"),
    ],
)
def test_a_bad_file_is_refused(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_missing_and_oversized_files_are_refused(tmp_path):
    path = tmp_path / "a.jsonl"
    with pytest.raises(InputError, match="No such file"):
        read_cases(path)
    with path.open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="1 GB"):
        read_cases(path)


def test_with_marks():
    assert with_marks("Hi", 2) == "<image><image>Hi"
    assert with_marks("Hi <image>", 1) == "Hi <image>"
    with pytest.raises(InputError, match="1 <image> mark for 2 images"):
        with_marks("<image>", 2)


KEYS = st.sampled_from(
    ["prompt", "image", "messages", "role", "content", "type", "text", "stop", "audio", "x"]
)
WORDS = st.sampled_from(["a.png", "user", "image", "text", IMAGE_MARK, "data:", "[{]", "~x", "\0", "\ud83d"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_row_gives_a_mark_for_each_image_or_an_input_error(read, row):
    try:
        [case] = read(json.dumps(row))
    except InputError:
        return
    assert sum(turn.text.count(IMAGE_MARK) for turn in case.turns) == len(case.images)


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1250", "Która rzeka płynie przez Kraków, i dokąd wpada? Odpowiedź uzasadnij."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy."),
        ("cp1251", "Опиши эту картинку подробно и скажи, где она снята."),
        ("mac_roman", "Décris une matinée de marché. Où est la gare, s'il vous plaît ?"),
        ("cp1252", "Décris une matinée de marché. Où est la gare, s'il vous plaît ?"),
        ("cp1252", "Qual é a população de São Paulo? Não sei."),
        ("cp1252", "What’s “this” – a naïve café?"),
    ],
)
def test_a_code_page_is_read_and_the_guess_is_told(tmp_path, encoding, prompt):
    (tmp_path / "a.csv").write_bytes(f"prompt\r\n{prompt}\r\n".encode(encoding))
    told = []
    assert [case.turns[0].text for case in read_cases(tmp_path / "a.csv", told.append)] == [prompt]
    assert "its encoding was guessed" in told[0]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1))
def test_utf_8_is_never_taken_for_a_code_page(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(json.dumps({"stop": [text], "prompt": "Go."}, ensure_ascii=False), encoding="utf-8")
    assert [len(case.stop) for case in read_cases(path, pytest.fail)] == [1]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1250", "Jaké je hlavní město?"),
        ("cp1251", "Привет"),
        ("shift_jis", "この画像を説明して。"),
        ("gbk", "请描述。"),
    ],
)
def test_text_that_may_be_guessed_wrongly_is_never_read_without_a_word(tmp_path, encoding, prompt):
    (tmp_path / "a.txt").write_bytes(f"Say {prompt}\n".encode(encoding))
    told = []
    [case] = read_cases(tmp_path / "a.txt", told.append)
    assert case.turns[0].text[:10] in told[0]
    assert "save it as UTF-8" in told[0]
