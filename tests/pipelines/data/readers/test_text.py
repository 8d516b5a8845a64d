"""Text and JSONL as windows of tokens, and tokens as text again."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropeway.conf.overrides import with_text_quoted
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.sampling import Decoder, Sampling, as_text, generate_tokens
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.texts import records, tokenizer_files
from ropeway.pipelines.data.readers.texts.windows import cut
from tests.support import texts
from tests.support.driving import composer, job
from tests.support.texts import chat, windows

WHOLE = "dataset.val_fraction=0 dataset.test_fraction=0"
BPE = "dataset.tokenizer=bpe"


@pytest.fixture(autouse=True)
def _own_cache_and_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))
    texts.write_tokenizer(tmp_path / "bpe")


def read(path, overrides=""):
    return load_dataset(job(f"dataset=text dataset.path={path} {overrides}").config.dataset)


def test_the_splits_follow_each_other_and_share_no_character():
    Path("a.txt").write_text(text := texts.prose())
    data = read("a.txt", "dataset.context=16")
    parts = ["".join(x for x, _ in windows(data, name)) for name in ("train", "val", "test")]
    assert "".join(parts) == text
    assert [round(len(x) / len(text), 2) for x in parts] == [0.72, 0.08, 0.2]
    assert all(whole[1:] == learnt for whole, learnt in windows(data))
    assert data.source.schema.language.tokenizer.size == len(set(text))


def test_a_document_stays_in_one_split_and_ends_with_the_end_token():
    texts.write_lines("a.jsonl", [{"text": chr(0x4E00 + n) * (20 + n)} for n in range(40)])
    data = read("a.jsonl", "dataset.context=8")
    found = {name: [x for x, _ in windows(data, name)] for name in data.splits}
    letters = [{x[0] for x in own} for own in found.values()]
    assert sum(map(len, letters)) == len(set().union(*letters)) == 40
    assert all(letters)
    assert all(len(set(x.removesuffix("<|end|>"))) == 1 for own in found.values() for x in own)
    assert sum(x.endswith("<|end|>") for own in found.values() for x in own) > 30


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(3, 9))
def test_windows_tile_each_document_but_for_a_lone_last_token(lengths, size):
    ends, expected = np.cumsum(lengths), []
    for document, (end, length) in enumerate(zip(ends, lengths, strict=True)):
        expected += [(x, min(size, end - x), document) for x in range(end - length, end - 1, size)]
    assert list(zip(*cut(ends, size, only_first=False), strict=True)) == expected


TEXT = "Größe, naïve café\n" + texts.prose(200)
SAVED = {
    "gzip.txt.gz": gzip.compress(TEXT.encode()),
    "gzip-unnamed.txt": gzip.compress(TEXT.encode()),
    "WINDOWS.TXT": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.txt": TEXT.encode("utf-16"),
    "no-suffix": TEXT.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_text_is_the_same_however_it_was_saved(name):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path(name).write_bytes(SAVED[name])
    assert read(name).part_hashes == read("clean.txt").part_hashes


def test_jsonl_is_the_same_with_blank_lines_other_letter_case_and_more_fields():
    pairs = [(f"{n} + 1", f" = {n + 1}") for n in range(30)]
    texts.write_lines("clean.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
    lines = [json.dumps({"id": 1, "Completion": b, "PROMPT": a}) for a, b in pairs]
    Path("messy.JSONL.gz").write_bytes(gzip.compress("\r\n \r\n".join(lines).encode("utf-8-sig")))
    assert read("messy.JSONL.gz").part_hashes == read("clean.jsonl").part_hashes


def test_reading_in_blocks_changes_no_token(monkeypatch):
    Path("a.txt").write_text(TEXT)
    monkeypatch.setattr(records, "_BLOCK", 37)
    data = read("a.txt", f"{BPE} {WHOLE}")
    assert data.train.examples.inputs.tokens.tolist() == [
        *data.source.schema.language.tokenizer.encode(TEXT),
        261,
    ]


def test_a_folders_files_are_documents_and_its_names_may_give_the_splits():
    for name, letter in (
        ("train/a.txt", "a"),
        ("train/b.md", "b"),
        ("valid.txt", "v"),
        ("README.md", "r"),
    ):
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_text(letter * 40)
    data = read("corpus", "dataset.context=8 dataset.test_fraction=0")
    assert [{x[0] for x, _ in windows(data, name)} for name in ("train", "val")] == [{*"ab"}, {"v"}]
    assert "left out: 1, such as README.md" in data.plan()["reading"]
    Path("corpus/notes.txt").write_text("more")
    with pytest.raises(UserError, match=r"holds train, and notes\.txt, which names no split"):
        read("corpus")


def test_only_a_completion_counts_even_where_a_token_would_span_its_start():
    pairs = [("the cat", " sat"), ("Say: ", "at"), ("", "the"), ("a", "b</s>c")]
    texts.write_lines("a.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
    assert windows(read("a.jsonl", f"{BPE} {WHOLE}")) == [
        ("the cat sat</s>", " sat</s>"),
        ("Say: at</s>", "at</s>"),
        ("<s>the</s>", "the</s>"),
        ("ab</s>c</s>", "b</s>c</s>"),
    ]


def test_the_end_token_may_come_from_the_models_config_and_is_missed_aloud(capsys):
    texts.write_lines("a.jsonl", [{"prompt": "a", "completion": "b"}])
    Path("bpe/tokenizer_config.json").unlink()
    assert windows(read("a.jsonl", f"{BPE} {WHOLE}")) == [("ab", "b")]
    assert "names no end token" in capsys.readouterr().err
    Path("bpe/config.json").write_text('{"eos_token_id": [261]}')
    assert windows(read("a.jsonl", f"{BPE} {WHOLE}")) == [("ab</s>", "b</s>")]


def test_jsonl_under_another_name_is_not_learnt_as_text_in_silence(capsys):
    texts.write_lines("a.txt", [{"text": "some words"}] * 50)
    read("a.txt")
    assert "looks like JSONL, and is read as plain text" in capsys.readouterr().err


@pytest.mark.parametrize(
    "template",
    [
        texts.CHAT_TEMPLATE,
        texts.CHAT_TEMPLATE.replace("{{ m.c", "{% generation %}{{ m.c").replace(
            "}}</s>", "}}{%- endgeneration %}{{ eos_token }}"
        ),
    ],
)
def test_only_the_assistants_messages_count(template):
    texts.write_tokenizer("bpe", template)
    texts.write_lines("a.jsonl", [chat("{{ 1 + 1 }}", "no", "and?", "yes", "bye")])
    data = read("a.jsonl", f"{BPE} {WHOLE}")
    whole = (
        "<s>user\n{{ 1 + 1 }}</s>\n<s>assistant\nno</s>\n<s>user\nand?</s>\n<s>assistant\nyes</s>"
    )
    assert windows(data) == [(whole, "no</s>yes</s>")]
    assert data.source.schema.language.tokenizer.is_for_chat


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('escaped') }}", "is unsafe"),
        ("{{ messages.append(1) }}", "is unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Line 1 .* Roles must alternate"),
        ("{% if %}", "is refused by the chat template"),
        ("{{ messages | length }}", "role assistant, which the chat template drops"),
        (
            "{{ messages | length }}" + texts.CHAT_TEMPLATE,
            "the chat template rewrites earlier turns",
        ),
        (None, "the tokenizer has none. Set dataset.tokenizer"),
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_fail_in_silence(template, message):
    texts.write_tokenizer("bpe", template)
    texts.write_lines("a.jsonl", [chat("hi", "ho")])
    with pytest.raises(UserError, match=message):
        read("a.jsonl", BPE)
    assert not Path("escaped").exists()


def test_examples_past_the_context_are_counted_aloud(capsys):
    pairs = [("a" * 3, "b"), ("a" * 6, "b" * 9), ("a" * 20, "b")]
    texts.write_lines("a.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
    assert [x for _, x in windows(read("a.jsonl", f"dataset.context=8 {WHOLE}"))] == [
        "b<|end|>",
        "bbb",
    ]
    warning = capsys.readouterr().err
    assert "2 of the 3 examples are cut off" in warning
    assert "1 of those are left out" in warning
    assert "dataset.context=21 would hold them all" in warning


GOOD = b'{"text": "some words"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "overrides", "message"),
    [
        ("a.txt", b"", "", "holds no text"),
        ("a.txt", b" \n\n", BPE, "holds no text"),
        ("a.jsonl", b'{"text": ""}', "", "holds no text"),
        ("a.txt", b"short", "", "holds 5 tokens, and dataset.context=128 needs 129"),
        ("a.txt", b"x" * 129, "", "more text, or a lower dataset.context"),
        ("a.txt", b"caf\xe9 " * 99, "dataset.encoding=utf-8", "not text in utf-8. .* dataset.enc"),
        ("a.txt", "text".encode("utf-16-le"), "dataset.encoding=utf-8", "not text in utf-8"),
        ("a.txt", b"text", "dataset.encoding=klingon", "dataset.encoding=klingon is unknown"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:99], "", "cut off or damaged"),
        ("a.jsonl", GOOD + b'{"text": "cut', "", r"Line 3 of .*a\.jsonl is not valid JSON"),
        ("a.jsonl", GOOD + b'{"question": "?"}', "", 'Line 3 .* has question. It must have "text"'),
        ("a.jsonl", GOOD + b'{"completion": "?"}', "", "Line 3 .* has completion. It must"),
        ("a.jsonl", GOOD + b'{"text": null}', "", 'Line 3 .* has no value. It must have "text"'),
        ("a.jsonl", GOOD + b"[1]", "", "Line 3 .* is not an object"),
        ("a.json", b'[{"text": "a"},\n {"text"}]', "", "a.json is not valid JSON .* at line 2"),
        ("a.jsonl", GOOD + b"1", "", "Line 3 .* is not an object"),
        ("a.jsonl", b'{"messages": [{"role": "", "content": "", "weight": 2}]}', "", "weight"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', BPE, "Line 3 .* not a Unicode character"),
        ("a.jsonl", GOOD + b'{"prompt": "", "completion": "a"}', "", "Line 1 .* Give one kind"),
        ("a.jsonl", b'{"messages": [{"from": "gpt"}]}', "", 'the texts "role" and "content"'),
        ("a.jsonl", json.dumps(chat("hi")).encode(), "", 'no message with the role "assistant"'),
        ("a.jsonl", b'{"prompt": "long", "completion": "a"}', "dataset.context=2", "No answer"),
        ("a.txt", b"text", "dataset.tokenizer=./none", "has no tokenizer.json"),
        ("a.txt", b"text", "dataset.tokenizer=bpe/tokenizer_config.json", "is not a tokenizer"),
    ],
)
def test_bad_input_gets_one_message(name, content, overrides, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(name, overrides)


def test_the_cache_is_used_until_the_file_changes_or_the_cache_is_damaged():
    Path("a.txt").write_text("ab" * 200)
    first = read("a.txt")
    (tokens,) = Path("cache").rglob("tokens.bin")
    written = tokens.stat().st_mtime_ns
    assert (read("a.txt").part_hashes, tokens.stat().st_mtime_ns) == (first.part_hashes, written)
    expected = first.part_hashes
    tokens.write_bytes(b"cut")
    assert read("a.txt").part_hashes == expected
    Path("a.txt").write_text("ac" * 200)  # the same ids, of other characters
    assert read("a.txt").part_hashes != expected


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "about.json"])
def test_damage_that_keeps_a_cached_files_size_is_not_trained_on(name):
    Path("a.txt").write_text(texts.prose())
    expected = windows(read("a.txt"))
    (file,) = Path("cache").rglob(name)
    content = file.read_bytes()
    if name == "about.json":
        file.write_bytes(content.replace(b'"kind": "text"', b'"kind": "test"'))
    else:
        file.write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
    assert windows(read("a.txt")) == expected


def test_a_cached_corpus_is_never_held_in_memory():
    Path("a.txt").write_text(texts.prose(1000) * 3000)
    size = 4 * Path("a.txt").stat().st_size
    config = job("dataset=text dataset.path=a.txt dataset.context=1024").config.dataset
    load_dataset(config)
    tracemalloc.start()
    try:
        assert load_dataset(config).part_hashes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 40e6
    assert peak < 0.75 * size


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), np.array([1, 16, 4, 9]) / 30),
        (Sampling(1, top_k=3), np.array([0, 4, 2, 3]) / 9),
        (Sampling(1, top_p=0.5), np.array([0, 4, 0, 3]) / 7),
        (Sampling(1, top_k=2, top_p=0.5), [0, 1, 0, 0]),
    ],
)
def test_sampling_keeps_the_likeliest_tokens_in_their_proportions(sampling, expected):
    np.testing.assert_allclose(sampling.probabilities(np.log([0.1, 0.4, 0.2, 0.3]) + 999), expected)


def test_text_is_given_in_whole_characters_up_to_the_end_token():
    tokenizer = tokenizer_files.named(str(Path("bpe").resolve()))
    script = [*tokenizer.encode("né 山"), 261, 65]
    decoder = Decoder(99, lambda: 0, lambda _, n: (np.eye(262)[[script[n]]], n + 1))
    pieces = as_text(tokenizer, [65], generate_tokens(decoder, tokenizer, [65], 99, Sampling(0)))
    assert list(filter(None, pieces)) == ["n", "é", " ", "山"]


def test_a_character_in_bytes_may_follow_another_across_the_prompts_end():
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    tokenizer = Tokenizer(json.dumps({"version": "1.0", "model": model, "decoder": decoder}))
    assert "".join(as_text(tokenizer, "我喜欢".encode(), iter("猫 ok".encode()))) == "猫 ok"


@pytest.mark.parametrize(
    "prompt", ['"Hello," she said', "'Tis 1,2", "echo ${HOME} \\${x}", "12", "a\n b\\", "[x]: {y}"]
)
def test_a_prompt_on_the_command_line_stays_the_text_that_it_is(prompt):
    line = with_text_quoted(f"pipeline.prompt={prompt}", sweeping=False)
    assert with_text_quoted(line, sweeping=False) == line
    assert (
        composer().job(["pipeline=generate", line]).config.pipeline.stage.options["prompt"]
        == prompt
    )
