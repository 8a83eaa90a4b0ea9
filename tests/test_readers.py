"""Each task kind reads the files that annotation tools and data libraries write."""

import json
from pathlib import Path

import pytest
from support import write_file

from datasets import DataFormatError, Example, Schema, read_examples
from multitask_bert.config import Settings
from multitask_bert.data.corpus import open_corpus, read_paragraphs
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.tasks import make_task
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.task_file import read_task_file

INPUT_ERRORS = DataFormatError, UserError


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return Tokenizer.load(Path(tiny_checkpoint))


@pytest.fixture(scope="module")
def build_task(tokenizer):
    return lambda kind, **fields: make_task(
        TaskSpec(name="t", kind=kind, train=("train",), **fields), Settings(), tokenizer, 512
    )


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def format_labeled_rows(labels):
    return format_json_lines({"text": "a", "label": label} for label in labels)


def read_file(task, text, name="train.csv", labeled=True):
    return list(task.read(write_file(name, text), labeled))


def read_labels(task, text, name="train.csv"):
    return [example.label for example in read_file(task, text, name)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Boa atuação, sem emoção", "cp1252"),
        ("Paid £20", "cp1252"),
        ("only £9.99", "cp1252"),
        ("naïve", "cp1252"),
        ("café", "cp1252"),
        ("很好", "gbk"),
        ("很好", "utf-16"),
        ("很好", "utf-32"),
        ("この映画はとても面白かったです。", "cp932"),
        ("這部電影很好看，我很喜歡。", "big5"),
        ("이 영화는 정말 재미있었어요", "cp949"),
    ],
)
def test_encoding_is_detected_after_many_ascii_rows(build_task, text, encoding):
    path = write_file("a.tsv", "text\tlabel\n" + "good\t1\n" * 5000 + f"{text}\t0\n", encoding)
    assert list(build_task("classification").read(path))[-1].texts == (text,)


def test_invalid_byte_in_utf8_file_names_line(build_task):
    Path("a.csv").write_bytes("text,label\natuação,1\n".encode() + b"caf\xe9,0\n")
    with pytest.raises(DataFormatError, match=r"line 3 .*--encoding"):
        list(build_task("classification").read(Path("a.csv")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            format_labeled_rows([["yes"], [], None, float("nan"), "no"]),
            ["yes", None, None, None, "no"],
        ),
        ("text,label\na,['yes']\nb,[]\nc,NA\nd,nan\ne,None\n", ["yes", None, None, None, "None"]),
        ("text,label\na,[other]\nb,(1)\n", ["[other]", "(1)"]),
        ("text,label\na,yes\n\ufeffText,Label\nb,no\n", ["yes", "no"]),
        ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb\n", ["1"]),
        ("text,label\na,yes\ntext,label \nb,no\n", ["yes", "no"]),
        ("text,label\na,[nan]\nb,set()\n", [None, None]),
        ("text,quality,label\na,high,yes\n", ["yes"]),
        (
            '{"text": null, "label": 1}\n{"txt": "a", "label": 1}\n{"text": "a", "label": 1}',
            [None, None, "1"],
        ),
    ],
)
def test_class_is_never_a_header_missing_value_or_list(build_task, text, expected):
    assert read_labels(build_task("classification"), text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_labeled_rows([["a"], ["a", "b"]]), "line 2: .* 2 values"),
        (format_labeled_rows(["a", [[0, 4, "PER"]]]), "line 2: .* nested"),
        ("text,label\na,yes\nlabel,text\nno,b\n", "line 3: the header is repeated"),
    ],
)
def test_invalid_class_names_line(build_task, text, message):
    with pytest.raises(DataFormatError, match=message):
        read_labels(build_task("classification"), text)


def test_label_studio_export_is_read(build_task):
    result = {"from_name": "label", "type": "choices", "value": {"choices": ["a", "b"]}}
    records = [
        {"id": 7, "data": {"text": "x"}, "annotations": [{"result": [result]}]},
        {"id": 8, "data": {"text": "y"}, "annotations": []},
    ]
    examples = read_file(build_task("multi_label"), json.dumps(records))
    assert [(example.id, example.label) for example in examples] == [("7", ("a", "b")), ("8", None)]


def test_missing_value_marker_is_a_label_only_if_valid(build_task):
    text = format_labeled_rows([-1, "NA", 1])
    assert read_labels(build_task("binary", labels=("0", "1")), text) == [None, None, "1"]
    assert read_labels(build_task("classification", labels=("-1", "NA", "1")), text) == [
        "-1",
        "NA",
        "1",
    ]
    assert read_labels(build_task("regression", range=(0, 5)), text) == [None, None, 1]
    assert read_labels(build_task("regression"), text) == [-1, None, 1]


def test_minus_one_is_inferred_as_class_only_on_signed_scale(build_task):
    task = build_task("classification")
    with pytest.raises(UserError, match=r"line 4: -1 .*`labels`"):
        task.fit(read_file(task, format_labeled_rows([0, 1, 2, -1])))
    task.fit(read_file(task, format_labeled_rows([0, 1, -1])))
    assert task.spec.labels == ("-1", "0", "1")


@pytest.mark.parametrize(
    "cell", ["a#b", "['a' 'b']", "('a', 'b')", "{'b', 'a'}", "[a, b]", '{"choices": ["a", "b"]}']
)
def test_multi_label_parses_serialized_names(build_task, cell):
    assert build_task("multi_label").parse_label(cell) == ("a", "b")


@pytest.mark.parametrize(
    ("cell", "labels", "expected"),
    [
        ("['b', nan]", (), ("b",)),
        ("a|NA", (), ("a",)),
        ("set()", (), ()),
        ("a|NA", ("a", "NA"), ("NA", "a")),
    ],
)
def test_multi_label_drops_missing_values(build_task, cell, labels, expected):
    task = build_task("multi_label", labels=labels)
    assert read_labels(task, f'text,label\na,"{cell}"\n') == [expected]


@pytest.mark.parametrize("text", ["a\tO\nb\tnan\n", '{"tokens": ["a", "b"], "tags": ["O", "nan"]}'])
def test_sentence_with_missing_tag_is_unlabeled(build_task, text):
    assert read_labels(build_task("tagging"), text, "a.conll") == [None]
    task = build_task("tagging", labels=("O", "nan"))
    assert read_labels(task, text, "a.conll") == [("O", "nan")]


def test_multi_label_keeps_punctuation_in_names(build_task):
    assert build_task("multi_label").parse_label("C#|#tag|f(x)") == ("#tag", "C#", "f(x)")
    task = build_task("multi_label", labels=("a#b", "c, d"))
    assert task.parse_label("a#b|c, d") == ("a#b", "c, d")


@pytest.mark.parametrize("cell", ["(1, 1, 0)", "[1 1 0]", "[1. 1. 0.]", "[ True  True False]"])
def test_multi_hot_vector_requires_labels(build_task, cell):
    assert build_task("multi_label", labels=("a", "b", "c")).parse_label(cell) == ("a", "b")
    with pytest.raises(ValueError, match="name its 3 classes"):
        build_task("multi_label").parse_label(cell)


@pytest.mark.parametrize("labels", [[[1, 0], [0, 1]], [[1, 0], [0, 0]]])
def test_two_class_multi_hot_vector_requires_labels(build_task, labels):
    task = build_task("multi_label")
    with pytest.raises(INPUT_ERRORS, match="name its 2 classes"):
        task.fit(read_file(task, format_labeled_rows(labels)))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'text\na\n""\nb, c\n', {"0": "a", "2": "b, c"}),
        ("a.csv", "text,note\na,x\n,\ntext,note\nb,y\n", {"0": "a", "3": "b"}),
        (
            "a.txt",
            "Good plot, content, and cast\nDull\n",
            {"0": "Good plot, content, and cast", "1": "Dull"},
        ),
        ("a.txt", "Content\nDull\n", {"0": "Content", "1": "Dull"}),
        ("a.txt", '{"error": 1} was shown\nDull\n', {"0": '{"error": 1} was shown', "1": "Dull"}),
        ("a.txt", "id,text\n7,a\n", {"7": "a"}),
        ("a.txt", '{"text": "a"}\n', {"0": "a"}),
    ],
)
def test_prediction_ids_match_input_rows(build_task, name, text, expected):
    examples = read_file(build_task("classification"), text, name, labeled=False)
    assert {example.id: example.texts[0] for example in examples} == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "word\ttag\nAda\tB-PER\nsings\tO\n"),
        ("a.conll", "id token ner\n\n1 Ada B-PER\n2 sings O\n"),
        ("a.json", '{"tokens": ["Ada", "sings"], "ner_tags": ["B-PER", "O"]}\n'),
        ("a.txt", '[{"tokens": ["Ada", "sings"], "ner_tags": [1, 0]}]'),
        ("a.csv", "tokens,ner_tags\n['Ada' 'sings'],[1 0]\n"),
        ("a.tsv", "tokens\ttags\n['Ada', 'sings']\t['B-PER', 'O']\n"),
    ],
)
def test_tagging_reads_format_by_content(build_task, name, text):
    (example,) = read_file(build_task("tagging", labels=("O", "B-PER")), text, name)
    assert (example.texts, example.label) == (("Ada", "sings"), ("B-PER", "O"))


def test_integer_tags_require_labels(build_task):
    task = build_task("tagging")
    with pytest.raises(UserError, match="class indices"):
        task.fit(read_file(task, '{"tokens": ["a", "b", "c"], "tags": [1, 2, 0]}'))


def test_conll_keeps_whitespace_word(build_task):
    (example,) = read_file(build_task("tagging"), "a\tB-x\n \tI-x\nb\tO\n", "a.conll")
    assert (example.texts, example.label) == (("a", " ", "b"), ("B-x", "I-x", "O"))


@pytest.mark.parametrize("document_count", [1, 2])
def test_conll_groups_by_document_only_if_there_are_several(build_task, document_count):
    text = "-DOCSTART- -X- O\na -X- _ O\n\nb -X- _ O\n\nc -X- _ O\n\n" * document_count
    examples = read_file(build_task("tagging"), text, "a.conll")
    assert len({example.group for example in examples}) == {1: 3, 2: 2}[document_count]


def test_bmes_tags_are_scored_as_entities(build_task):
    task = build_task("tagging", labels=("O", "B-x", "M-x", "E-x", "S-x"))
    example = Example("", tuple("abcd"), ("B-x", "M-x", "E-x", "S-x"))
    prediction = {"tags": ["B-x", "M-x", "E-x", "O"]}
    assert task.metrics([prediction], [example])["f1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in दिल्ली and Sa\u0303o.\n", [("in", "दिल्ली", "and", "Sa\u0303o", ".")]),
        ("a b\n\nc d\n\ne f\n", [("a", "b"), ("c", "d"), ("e", "f")]),
        (
            "他在北京\n\n她去上海\n\n我们很好\n",
            [tuple("他在北京"), tuple("她去上海"), tuple("我们很好")],
        ),
        ("Ada\nsings\n\nBob\nruns\n", [("Ada", "sings"), ("Bob", "runs")]),
        ("Ada B-PER\nsings O\n", [("Ada", "sings")]),
    ],
)
def test_tagging_splits_text_file_into_words(build_task, text, expected):
    examples = read_file(build_task("tagging"), text, "a.txt", labeled=False)
    assert [example.texts for example in examples] == expected


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([{"text": "a", "answer_start": 8}], (("a", 8),)),
        ("{'text': ['a'], 'answer_start': [8]}", (("a", 8),)),
        (
            "{'text': array(['a'], dtype=object), 'answer_start': array([8], dtype=int32)}",
            (("a", 8),),
        ),
        ("[1]", (("[1]", 2),)),
        ([], ()),
        ("{'text': [], 'answer_start': []}", ()),
        (None, None),
    ],
)
def test_question_answering_parses_answers_in_any_layout(build_task, answers, expected):
    question = {"question": "what?", "answers": answers}
    context = {"context": "a [1] b a"}
    for document in (
        context | question,
        {"version": 1, "data": [context | question]},
        {"data": [{"paragraphs": [context | {"qas": [question]}]}]},
    ):
        assert read_labels(build_task("question_answering"), json.dumps(document)) == [expected]


def test_short_question_row_names_line(build_task):
    with pytest.raises(UserError, match="line 3: 2 columns where 3"):
        read_labels(build_task("question_answering"), "question,context,answer\nq,a b,a\nq,a b\n")


def test_corpus_reads_json_by_content():
    squad = {"data": [{"paragraphs": [{"context": "a", "qas": [{"question": "q"}] * 2}]}]}
    for document in (squad, [{"text": "a"}]):
        path = write_file("corpus.json", json.dumps(document))
        assert list(read_paragraphs(path, Schema(), None)) == [(0, "a")]


def test_corpus_cache_key_includes_suffix(tokenizer):
    document_counts = []
    for name in ("corpus.txt", "corpus.csv"):
        files = [str(write_file(name, "text\ngood\nbad\n"))]
        options = {"segment_chinese": False, "phrase_file": None}
        document_counts.append(
            len(open_corpus(files, "all", Schema(), tokenizer, None, **options).ends)
        )
    assert document_counts == [1, 2]


def test_task_file_rejects_empty_phrases():
    path = write_file("t.toml", "[tasks.t]\nkind = 'masked_lm'\ntrain = 'a.txt'\nphrases = ''\n")
    with pytest.raises(UserError, match="phrases cannot be ''"):
        read_task_file(path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Paid £20"),
        ("cp1252", "a naïve plot"),
        ("cp1252", "the café is nice"),
        ("cp1252", "très déçu du café"),
        ("cp1252", "El niño está aquí"),
        ("cp1250", "Świetny film i zła obsługa źle się czuję"),
        ("cp1250", "Výborný film doporučuji všem"),
        ("cp1251", "Отличный фильм всем советую"),
        ("koi8-r", "Отличный фильм всем советую"),
        ("cp1253", "Εξαιρετική ταινία τη συνιστώ"),
        ("cp1254", "Çok güzel bir film değil mi ışık"),
        ("cp1255", "סרט מצוין מומלץ לכולם"),
        ("cp1256", "فيلم رائع أنصح الجميع بمشاهدته"),
        ("cp874", "หนังดีมาก แนะนำทุกคน"),
    ],
)
def test_single_byte_encodings_are_detected(encoding, text):
    path = write_file("a.csv", f"text,label\n{text},pos\nThe kettle works,neg\n", encoding)
    assert next(read_examples(path, Schema(), None)).texts == (text,)
