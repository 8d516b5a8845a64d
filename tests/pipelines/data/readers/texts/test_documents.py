"""Instructions, chats and preferences, in the forms in which they are published."""

import datetime
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.sampling import Prompting, Sampling
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.texts import tokenizer_files
from tests.support import texts
from tests.support.driving import assembly_of, job
from tests.support.texts import chat, windows

WHOLE = "dataset.val_fraction=0 dataset.test_fraction=0"
WITH_TOOLS = (
    "{% if tools is not none %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# As Qwen3's does, it keeps the reasoning of the last answer alone.
FORGETFUL = texts.CHAT_TEMPLATE.replace(
    "m.content", "m.content if loop.last else m.content.split('</think>')[-1]"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
SYSTEM = {"role": "system", "content": "Be brief."}
OPENING = "<s>system\nBe brief.</s>\n<s>user\nAdd.\n1, 2</s>\n<s>assistant\n"


def read(rows, overrides="", template=texts.CHAT_TEMPLATE, label_kind="auto"):
    texts.write_tokenizer("bpe", template)
    if not isinstance(path := rows, str):
        texts.write_lines(path := "rows.jsonl", rows)
    settings = f"dataset=text dataset.path={path} dataset.tokenizer=bpe {WHOLE} {overrides}"
    return load_dataset(job(settings).config.dataset, label_kind=label_kind)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*pieces):
    return [{"type": "text", "text": x} for x in pieces]


SAME_CHAT = {
    "messages": {"messages": [SYSTEM, said("user", "Add.\n1, 2"), said("assistant", "3")]},
    "parts": {
        "messages": [SYSTEM, said("User", parts("Add.\n", "1, 2")), said("assistant", parts("3"))]
    },
    "alpaca": {"system": "Be brief.", "instruction": "Add.", "input": "1, 2", "output": 3},
    "dolly": {"system": "Be brief.", "Instruction": "Add.", "context": "1, 2", "response": "3"},
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [{"from": "human", "value": "Add.\n1, 2"}, {"from": "gpt", "value": "3"}],
    },
    "trl": {"prompt": [SYSTEM, said("user", "Add.\n1, 2")], "completion": [said("assistant", "3")]},
    "asked": {
        "system_prompt": "Be brief.",
        "instruction": "Add.",
        "question": "1, 2",
        "answer": "3",
    },
    "given": {"system": "Be brief.", "prompt": "Add.", "input": "1, 2", "completion": "3"},
    "apart": {"messages": [SYSTEM, said("user", "Add.\n1, 2")], "response": "3"},
    "in json": {"prompt": json.dumps([SYSTEM, said("user", "Add.\n1, 2")]), "completion": "3"},
    "marked": {"messages": [SYSTEM, said("user", "Add.\n1, 2"), said("assistant", "3</s>")]},
}


@pytest.mark.parametrize("form", SAME_CHAT)
def test_every_form_gives_the_same_chat_from_every_kind_of_file(form):
    rows = [SAME_CHAT[form]] * 2
    Path("a.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=2).encode("utf-8-sig")))
    texts.write_lines("lines.json", rows)
    Path("wrapped.json").write_text(json.dumps({"version": 1, "data": rows}, indent=1))
    sources = [rows, "a.json.gz", "lines.json", "wrapped.json"]
    if form != "parts":  # a column of Parquet has one type
        parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
        sources.append("a.parquet")
    for source in sources:
        assert windows(read(source)) == [(f"{OPENING}3</s>", "3</s>")] * 2


@pytest.mark.parametrize("ending", ["-00000-of-00001.parquet", ".jsonl"])
def test_the_hubs_folder_gives_its_splits(ending):
    Path("set/data").mkdir(parents=True)
    Path("set/dataset_info.json").write_text("{}")
    for name in "train", "test":
        file, rows = f"set/data/{name}{ending}", [chat("?", name)]
        if ending == ".jsonl":
            texts.write_lines(file, rows)
        else:
            parquet.write_table(pa.Table.from_pylist(rows), file)
    data = read("set", "dataset.test_fraction=0.5")
    assert [windows(data, name)[0][1] for name in ("train", "test")] == ["train</s>", "test</s>"]


def test_instructions_do_without_a_template_and_their_history_is_learnt():
    data = read([{"instruction": "b", "output": "B", "history": [["a", "A"]]}], template=None)
    turn = "### Instruction:\n{}\n\n### Response:\n{}</s>"
    assert windows(data) == [(turn.format(*"aA") + turn.format(*"bB"), "A</s>B</s>")]
    tokenizer = data.source.schema.language.tokenizer
    assert tokenizer.decode(Prompting(tokenizer, 99).ids("c")) == turn.format("c", "")[:-4]


def test_an_answer_in_a_prompt_or_without_weight_is_not_learnt():
    earlier = [said("user", "a"), said("assistant", "no"), said("user", "b")]
    weighted = [earlier[0], earlier[1] | {"weight": 0}, earlier[2], said("assistant", "yes")]
    rows = [{"prompt": earlier, "completion": [said("assistant", "yes")]}, {"messages": weighted}]
    assert [x for _, x in windows(read(rows))] == ["yes</s>"] * 2


CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = {
    "objects": said("assistant", None, tool_calls=[{"type": "function", "function": CALL}]),
    "openai": {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"a":1}'}}]},
    "sharegpt": {"from": "function_call", "value": json.dumps(CALL)},
}


@pytest.mark.parametrize("form", CALLING)
def test_tools_and_their_calls_reach_the_template_or_stop_the_run(form):
    turns = [said("user", "?"), CALLING[form], said("observation", "2"), said("assistant", "Two")]
    row = {"messages": turns, "tools": json.dumps(TOOLS) if form == "sharegpt" else TOOLS}
    ((text, learnt),) = windows(read([row], template=WITH_TOOLS))
    assert text.startswith(f"<s>tools\n{json.dumps(TOOLS)}</s>\n<s>user")
    assert "<s>tool\n2</s>" in text
    assert learnt == f"{json.dumps(CALL)}</s>Two</s>"
    with pytest.raises(
        UserError, match=r"Line 1 .* tool calls and the tools, which the chat templ"
    ):
        read([row])


@pytest.mark.parametrize(
    ("row", "template", "lost"),
    [
        (
            {"messages": [SYSTEM, said("user", "brief."), said("assistant", "Be brief.")]},
            texts.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "a message of the role system",
        ),
        (
            {"messages": [said("user", "?"), said("assistant", "a", reasoning_content="b")]},
            texts.CHAT_TEMPLATE,
            'a "reasoning_content"',
        ),
        (chat("?", "<think>b</think>a"), FORGETFUL.replace("loop.last", "false"), "reasoning"),
        (chat("?", "a", documents=[{"text": "b"}]), texts.CHAT_TEMPLATE, "the documents"),
    ],
)
def test_what_a_template_drops_is_named(row, template, lost):
    with pytest.raises(UserError, match=f"has {lost}, which the chat template drops. Use a model"):
        read([row], template=template)


def test_a_template_that_rewrites_answers_gives_each_as_it_is_generated_and_in_one_split():
    rows = [chat(f"{n}", "<think>x</think>a", "and?", "<think>y</think>b") for n in range(30)]
    data = read(rows, "dataset.test_fraction=0.5", FORGETFUL)
    (first, second), number = windows(data)[:2], windows(data)[0][0].split("\n")[1][:-4]
    opening = f"<s>user\n{number}</s>\n<s>assistant\n"
    assert first == (f"{opening}<think>x</think>a</s>", "<think>x</think>a</s>")
    assert second[0] == f"{opening}a</s>\n<s>user\nand?</s>\n<s>assistant\n{second[1]}"
    assert second[1] == "<think>y</think>b</s>"
    assert {*data.train.rows // 2}.isdisjoint(data.test.rows // 2)
    assert "30 chats give several examples" in data.plan()["reading"]


def test_a_template_gets_its_options_the_date_and_the_branch_for_tools():
    template = "{{ documents }} {{ mood }} {{ strftime_now('%Y-%m') }} " + texts.CHAT_TEMPLATE
    row = chat("?", "a", chat_template_kwargs={"mood": "glad"})
    assert (
        windows(read([row], "dataset.date=2001-02-03", template))[0][0][:18] == "None glad 2001-02 "
    )
    assert read([row], "", template).source.settled == {"date": str(datetime.date.today())}
    named = [{"name": "default", "template": texts.CHAT_TEMPLATE}]
    named.append({"name": "tool_use", "template": WITH_TOOLS + "\n"})
    found = windows(read([chat("?", "a"), chat("?", "a", tools=TOOLS)], template=named))
    assert [text[:9] for text, _ in found] == ["<s>user\n?", "<s>tools\n"]


def test_rows_that_are_marked_as_bad_are_left_out_and_unused_fields_are_listed():
    rows = [chat("?", "a", label=True, id=1), chat("?", "b", label=False), chat("?", "c", weight=0)]
    data = read([*rows, chat("?", "d", label="maths")])
    assert [x for _, x in windows(data)] == ["a</s>", "d</s>"]
    assert "Unused fields: id, label. 2 rows are left out" in data.plan()["reading"]
    assert len(read(rows, "dataset.ignore_columns=[label,weight]").train) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("?", "a", label=0), "may mark bad answers. .* dataset.ignore_columns=label"),
        (chat("?", "a", weight=0.5), '"weight", which is 0.5 and not 0 or 1'),
        (chat("?", "a", images=["a.png"]), '"images", which the model would never see'),
        (chat([{"type": "image_url"}], "a"), "a part of the type image_url"),
        ({"prompt": "?", "chosen": "a", "rejected": "b"}, "Use experiment=dpo"),
        ({"instruction": "?", "input": "a"}, "has instruction, input. It must have"),
        ({"question": "why?", "answer": "a", "text": "b"}, 'and also "question" and "answer"'),
        ({"question": "?", "answer": "a", "history": 5}, '"history" as a list of pairs'),
        (SAME_CHAT["messages"] | {"system": "Other"}, "another system message"),
    ],
)
def test_a_field_whose_meaning_would_be_lost_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        read([row])


def test_start_and_end_tokens_are_not_doubled():
    texts.write_tokenizer("bpe")
    definition = json.loads(Path("bpe/tokenizer.json").read_text())
    start, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [260], "tokens": ["<s>"]}},
    }
    texts.write_tokenizer("opening")
    Path("opening/tokenizer.json").write_text(json.dumps(definition))
    rows = [{"prompt": a, "completion": b} for a, b in [("a", "b"), ("<s>a", "b</s>")]]
    data = read(rows, "dataset.tokenizer=opening")
    assert windows(data) == [("<s>ab</s>", "b</s>")] * 2
    assert Prompting(data.source.schema.language.tokenizer, 9).ids("<s>a") == [260, 97]
    data = read(
        [{"text": "abc"}, {"text": "<s>abc</s>"}], "dataset.tokenizer=opening dataset.context=8"
    )
    assert [x for x, _ in windows(data)] == ["<s>abc</s>"] * 2


def test_the_token_that_ends_a_turn_is_learnt_and_stops_generation_though_it_is_not_the_models():
    data = read([chat("?", "a")], template=texts.CHAT_TEMPLATE.replace("</s>", "<s>"))
    assert windows(data)[0][1] == "a<s>"
    assert tokenizer_files.token_ids(data.source.schema.language.tokenizer)["eos_token_id"] == [
        260,
        261,
    ]
    data = read([chat("?", "a")], template=texts.CHAT_TEMPLATE.replace("</s>", ""))
    assert windows(data)[0][1] == "a\n</s>"


def test_prompts_get_the_system_message_and_the_tools_that_all_examples_have():
    def prompt(rows, **options):
        tokenizer = read(rows, template=WITH_TOOLS).source.schema.language.tokenizer
        return tokenizer.decode(Prompting(tokenizer, 999, **options).ids("Add.\n1, 2"))

    row = SAME_CHAT["alpaca"]
    assert prompt([row, row]) == OPENING
    assert prompt([row], system="Be rude.") == OPENING.replace("brief", "rude")
    tokenizer = read([row]).source.schema.language.tokenizer
    replaced = Prompting(tokenizer, 99, system="Be brief.").ids(
        [said("system", "No"), said("user", "Add.\n1, 2")]
    )
    assert tokenizer.decode(replaced) == OPENING
    assert prompt([row], system="") == prompt([row, chat("?", "a")]) == OPENING.split("\n", 2)[2]
    assert prompt([row | {"tools": TOOLS}]) == f"<s>tools\n{json.dumps(TOOLS)}</s>\n{OPENING}"


def test_sampling_is_the_publishers_unless_it_is_set():
    texts.write_tokenizer("bpe")
    Path("bpe/generation_config.json").write_text('{"temperature": 0.3, "top_k": 20}')
    tokenizer = tokenizer_files.read(Path("bpe/tokenizer.json"))
    assert Sampling.of(tokenizer, top_k=5, top_p=None) == Sampling(0.3, 5)
    Path("bpe/generation_config.json").write_text('{"do_sample": false}')
    assert Sampling.of(tokenizer_files.read(Path("bpe/tokenizer.json"))).temperature == 0


ASKED, GOOD, BAD = [said("user", "?")], [said("assistant", "a")], [said("assistant", "b")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"input": "?", "chosen": "a", "rejected": "b"},
        {"messages": ASKED + GOOD, "rejected_response": "b"},
        {"prompt": "?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"instruction": "?", "input": "", "output": "c", "chosen": "a", "rejected": "b"},
        {"conversations": ASKED, "chosen": {"from": "gpt", "value": "a"}, "rejected": BAD[0]},
    ],
)
def test_every_form_of_preference_gives_the_same_pair(row):
    opening = "<s>user\n?</s>\n<s>assistant\n"
    found = windows(read([row], label_kind="pairs"))
    assert found == [(f"{opening}{x}</s>", f"{x}</s>") for x in "ab"]


def test_pairs_of_texts_may_hold_their_prompt_and_one_prompts_pairs_share_a_split():
    rows = [{"chosen": f"Q{n % 20}: yes {n}", "rejected": f"Q{n % 20}: yet"} for n in range(60)]
    assert windows(read(rows, label_kind="pairs"))[:2] == [
        ("Q0: yes 0</s>", " yes 0</s>"),
        ("Q0: yet</s>", " yet</s>"),
    ]
    data = read(rows, "dataset.test_fraction=0.5", label_kind="pairs")
    assert {*data.train.rows % 20}.isdisjoint(data.test.rows % 20)


def test_the_recipe_cuts_only_what_the_model_cannot_hold_and_trains_for_whole_epochs(capsys):
    texts.write_llama(max_position_embeddings=2000)
    texts.write_lines("a.jsonl", [chat(f"{n}", "b" * (1500 if n else 1)) for n in range(200)])
    assembly = assembly_of(recipe := "experiment=lora model.pretrained=llama dataset.path=a.jsonl")
    assert all(x.endswith("b</s>") for _, x in windows(assembly.data))
    assert (len(assembly.data.val), assembly.total_steps) == (19, 3 * (171 // 4))
    assert not capsys.readouterr().err
    texts.write_llama(max_position_embeddings=100)
    assert assembly_of(recipe).data.example_shape == (100,)
    assert "199 of the 200 examples are cut off after 100 tokens" in capsys.readouterr().err


def test_the_recipe_for_plain_text_counts_steps_and_only_chats_get_an_instruct_model():
    texts.write_prose()
    texts.write_lines("a.jsonl", [chat("?", "a", label=1)])
    plain, chats = (
        job(f"experiment=lora dataset.path={x} dataset.ignore_columns=label").config
        for x in ("prose.txt", "a.jsonl")
    )
    assert (plain.train.steps, plain.train.batch_size, plain.dataset.val_fraction) == (100, 2, 0.02)
    assert chats.model.pretrained == f"{plain.model.pretrained}-Instruct"


def test_a_conversation_that_grows_from_row_to_row_stays_in_one_split_unless_all_begin_alike():
    def rows(first):
        turns = [[first(n), "a", f"{n}", "b", "and?", "c"] for n in range(30)]
        return [chat(*own[: 2 * count]) for own in turns for count in (1, 2, 3)]

    data = read(rows(str), "dataset.test_fraction=0.2")
    assert (len(data.test), {*data.train.rows // 3} & {*data.test.rows // 3}) == (18, set())
    assert "rows with one prompt stay together" in data.note
    assert read(rows(lambda _: "Hello"), "dataset.test_fraction=0.2").test


def test_calls_in_messages_of_their_own_are_one_turn():
    calls = [said("tool_call", json.dumps(CALL))] * 2
    ((_, learnt),) = windows(read([{"messages": [*ASKED, *GOOD, *calls]}], template=WITH_TOOLS))
    assert learnt == f"a{json.dumps(CALL) * 2}</s>"


@pytest.mark.parametrize(
    "answers", [("yes", "no"), (ASKED + GOOD, [said("user", "!"), *BAD])], ids=["texts", "chats"]
)
def test_a_pair_without_a_common_prompt_is_refused(answers):
    with pytest.raises(UserError, match="do not begin with the same one"):
        read([dict(zip(("chosen", "rejected"), answers, strict=True))], label_kind="pairs")


def test_the_exported_template_supplies_the_system_message_as_the_text_that_it_is():
    system = 'Say "{{ 1 }}" \\n {% raw %} 山😀\n\x01'
    trained = read([chat("?", "a", system=system)]).source.schema.language.tokenizer
    tokenizer_files.write_for_generating(Path("bpe"), trained)
    exported = tokenizer_files.read(Path("bpe/tokenizer.json"))
    assert exported.system is None
    assert Prompting(exported, 999, chat=True).ids("?") == Prompting(trained, 999).ids("?")
