"""A row trains as its author meant, or the run says why not."""

import json
import logging

import datasets
import pandas
import pyarrow.feather
import pytest
from support.chats import TEMPLATES
from support.tiny_models import tiny_tokenizer

from patchgym import InputError
from patchgym.chat.messages import assistant, system, user
from patchgym.chat.rows import RowWriter
from patchgym.chat.template import Chat, ChatSettings
from patchgym.config.recipe import Recipe
from patchgym.training.batches import example_of
from patchgym.training.rows import describe_rows, write_rows

TOKENIZER = tiny_tokenizer()
CHAT = Chat(TOKENIZER, ChatSettings(template=TEMPLATES / "qwen3.jinja"))
TALK = [user("Q"), assistant("A")]


def schema(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def tool(name, **properties):
    return {"type": "function", "function": schema(name, **properties)}


def said(speaker, value):
    return {"from": speaker, "value": value}


def recipe_of(algorithm, data, rewards=("length",), **more):
    data = {"path": "rows", "rows": data} if not isinstance(data, str) else {"path": data}
    rewards = [{"name": each} if isinstance(each, str) else each for each in rewards]
    table = {
        "algorithm": algorithm,
        "data": data | more,
        "rewards": rewards * (algorithm == "grpo"),
    }
    return Recipe.check(table, "test")


@pytest.fixture
def read(tmp_path):
    return lambda *given, chat=CHAT, **more: write_rows(
        recipe_of(*given, **more), chat, tmp_path / "tasks.jsonl"
    )


@pytest.fixture
def tokens(read):
    """Of each row of data: the prompt for RL, or the token rows with their trained places."""

    def tokens(algorithm, data, **more):
        tasks = read(algorithm, data, **more)
        if algorithm == "grpo":
            return [RowWriter(CHAT, t.template_arguments).prompt(t.messages).ids for t in tasks]
        takes = "completions" if algorithm == "sft" else "pairs"
        return [example_of(task, takes, CHAT, 2048) for task in tasks]

    return tokens


CALL = {"name": "rain", "arguments": '{"day": 1}'}
CALLED = [
    user("Q"),
    assistant("", ("rain", {"day": 1})),
    {"role": "tool", "content": "7"},
    *TALK[1:],
]
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}


@pytest.mark.parametrize(
    ("algorithm", "row", "meaning"),
    [
        ("sft", {"conversations": [said("human", "Q"), said("gpt", "A")]}, {"messages": TALK}),
        (
            "sft",
            {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
            {"messages": TALK},
        ),
        ("sft", {"messages": list(map(json.dumps, TALK))}, {"messages": TALK}),
        ("sft", {"prompt": "Q", "response": "A"}, {"messages": TALK}),
        ("sft", {"prompt": TALK[:1], "completion": TALK}, {"messages": TALK}),
        ("sft", {"Instruction": "Q", "Input": "", "Output": "A"}, {"messages": TALK}),
        (
            "sft",
            {
                "instruction": "R",
                "input": "I",
                "output": "B",
                "history": [["Q", "A"]],
                "system": "S",
            },
            {"messages": [system("S"), *TALK, user("R\nI"), assistant("B")]},
        ),
        (
            "sft",
            {"messages": [user("Q"), assistant("A") | {"weight": 0}, user("R"), assistant("B")]},
            {"prompt": [*TALK, user("R")], "completion": "B"},
        ),
        (
            "sft",
            {"messages": [user("Q"), assistant("A") | {"thinking": "Hm"}]},
            {"prompt": "Q", "completion": "<think>\nHm\n</think>\n\nA"},
        ),
        (
            "sft",
            {
                "messages": [
                    user("Q"),
                    {"role": "assistant", "function_call": CALL},
                    {"role": "function", "name": "rain", "content": 7},
                    assistant("A"),
                ],
                "functions": [schema("rain")],
            },
            {"messages": CALLED, "tools": [tool("rain")]},
        ),
        (
            "sft",
            {
                "conversations": [
                    said("human", "Q"),
                    said("function_call", json.dumps(CALL)),
                    said("observation", "7"),
                    said("gpt", "A"),
                ],
                "tools": json.dumps([tool("rain")]),
            },
            {"messages": CALLED, "tools": [tool("rain")]},
        ),
        (
            "dpo",
            {
                "input": {"messages": [user("Q")], "tools": [tool("rain")]},
                "preferred_output": [assistant("A")],
                "non_preferred_output": [assistant("B")],
            },
            PAIR | {"tools": [tool("rain")]},
        ),
        (
            "dpo",
            {
                "conversations": [said("human", "Q")],
                "chosen": said("gpt", "A"),
                "rejected": said("gpt", "B"),
            },
            PAIR,
        ),
        ("dpo", {"messages": TALK, "chosen": "A", "rejected": "B"}, PAIR),
        (
            "dpo",
            {"system": "S", "chosen": TALK, "rejected": [user("Q"), assistant("B")]},
            PAIR | {"prompt": [system("S"), user("Q")]},
        ),
        ("grpo", {"instruction": "Q", "input": "I"}, {"prompt": "Q\nI"}),
        ("grpo", {"messages": TALK}, {"prompt": "Q"}),
        ("grpo", {"prompt": CHAT.text(TALK[:1])}, {"prompt": "Q"}),
    ],
)
def test_a_layout_means_what_its_plain_form_does(tokens, algorithm, row, meaning):
    assert tokens(algorithm, [row]) == tokens(algorithm, [meaning]) != [[]]


@pytest.mark.parametrize(
    ("more", "arguments"),
    [
        ({"tools": [tool("rain")]}, {"tools": [tool("rain")]}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"prompt": TALK}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_the_model_sees_all_of_a_prompt(tokens, more, arguments):
    row, options = {"prompt": TALK[:1]} | more, {"add_generation_prompt": True} | arguments
    expected = TOKENIZER.apply_chat_template(row["prompt"], chat_template=CHAT.template, **options)
    assert list(*tokens("grpo", [row])) == expected["input_ids"]


def test_verls_ground_truth_is_the_answer(read):
    row = {"prompt": TALK[:1], "reward_model": {"ground_truth": "7"}, "extra_info": {"sum": "8"}}
    assert read("grpo", [row], ["accuracy"])[0].columns["answer"] == "7"
    assert read("grpo", [row], columns={"answer": "extra_info.sum"})[0].columns["answer"] == "8"


@pytest.mark.parametrize(
    ("columns", "meaning"),
    [
        ({"text": "mine"}, {"text": "M"}),
        ({"messages": "talk"}, {"messages": TALK}),
        ({"prompt": "mine"}, {"prompt": "M", "completion": "C"}),
        ({"prompt": "instruction", "completion": "mine"}, {"prompt": "N\nI", "completion": "M"}),
        (
            {"prompt": "instruction", "system": "input"},
            {"prompt": "N", "system": "I", "completion": "C"},
        ),
    ],
)
def test_a_named_column_wins(tokens, columns, meaning):
    row = {"prompt": "P", "completion": "C", "text": "T", "instruction": "N", "input": "I"}
    row |= {"messages": [user("X"), assistant("Y")], "mine": "M", "talk": TALK}
    assert tokens("sft", [row], columns=columns) == tokens("sft", [meaning])


def test_arrow_changes_no_token(tokens, tmp_path):
    def row(name, arguments, **more):
        properties = {key: {"type": "string", **more} for key in arguments}
        reply = assistant("7") | ({"reasoning_content": "Hm"} if more else {"weight": 1})
        messages = [user("Q"), assistant("", (name, arguments)), CALLED[2], reply]
        return {"messages": messages, "tools": [tool(name, **properties)]}

    rows = [row("rain", {"city": "Oslo"}, default="Rome"), row("add", {"terms": [1, 2]})]
    expected, folder = tokens("sft", rows), tmp_path / "forms"
    folder.mkdir()
    lines = folder / "lines.jsonl"
    lines.write_text("\n".join(map(json.dumps, rows)))
    loaded = datasets.Dataset.from_json(str(lines), cache_dir=str(tmp_path / "cache"))
    structs = pyarrow.Table.from_pylist(rows)
    pyarrow.feather.write_feather(structs, folder / "structs.feather")
    for name, dataset in (("json", loaded), ("structs", datasets.Dataset(structs))):
        dataset.to_parquet(folder / f"{name}.parquet")
        dataset.to_json(folder / f"{name}.jsonl")
        dataset.save_to_disk(folder / name)
        frame = pandas.read_parquet(folder / f"{name}.parquet")
        frame.to_json(folder / f"{name}-by-column.json")
        for data in (dataset, frame.to_dict("records"), dataset.to_pandas().to_dict("records")):
            assert tokens("sft", data) == expected, name
    for path in folder.iterdir():
        assert tokens("sft", str(path)) == expected, path


def test_a_null_that_its_author_wrote_stays(tokens):
    tools = [tool("rain", day={"type": "integer", "default": None})]
    [[row]] = tokens(
        "sft", [{"messages": [user("Q"), assistant("", ("rain", {"day": None}))], "tools": tools}]
    )
    assert CHAT.decode(row.tokens).count(": null") == 2


@pytest.mark.parametrize(
    ("algorithm", "row", "cause"),
    [
        ("dpo", {"problem": "Q", "chosen": "A", "rejected": "B"}, "no prompt, but it has problem"),
        ("dpo", {"ask": "Is it?", "chosen": "It is", "rejected": "It is not"}, "prompt=ask"),
        ("sft", {"prompt": "Q", "completion": "A", "label": False}, "label is false"),
        ("sft", {"messages": TALK, "images": ["cat.png"]}, "only text"),
        ("sft", {"messages": [TALK[0], TALK[1] | {"weight": 0.5}]}, "message 1: its weight is 0.5"),
        ("sft", {"conversations": [said("narrator", "Q")]}, "unknown role 'narrator'"),
        ("sft", {"prompt": CHAT.text(TALK[:1]), "completion": "A", "system": "S"}, "already"),
        ("grpo", {"prompt": "Q", "answer": " "}, "the answer, ' ', is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, algorithm, row, cause):
    with pytest.raises(InputError, match=rf"data\[0\]: .*{cause}"):
        read(algorithm, [row], ["accuracy"])


def test_what_is_left_out_or_in_doubt_is_told(read, caplog):
    thought = {"prompt": "Q", "completion": assistant("A") | {"reasoning": "Hm"}}
    rows = [{"prompt": "Q", "completion": "A" * 90, "context": "C"}, thought, thought]
    read("sft", rows, chat=Chat(TOKENIZER), max_length=80)
    read("grpo", [{"prompt": "Q", "answer": "1"}, {"prompt": "R", "answer": "0,5"}], ["accuracy"])
    assert [r.message for r in caplog.records if r.levelno == logging.WARNING] == [
        "data[0]: the row is cut at max_length, 80 tokens (1 of 3 rows)",
        "data[1]: the chat template leaves out the reasoning (2 of 3 rows)",
        "rows: context is not used (1 of 3 rows)",
        "data[1]: the answer may be a decimal or a list, so both readings are paid (1 of 2 rows)",
    ]


def test_the_summary_shows_the_columns_and_the_trained_tokens(read):
    rows, chat = [{"ask": "Q", "completion": "A\x1b", "id": 1}], Chat(TOKENIZER)
    recipe = recipe_of("sft", rows, columns={"prompt": "ask"})
    lines = describe_rows(recipe, chat, read("sft", rows, columns={"prompt": "ask"})).splitlines()
    assert lines[:2] == ["columns    ask as prompt, completion", "not used   id"]
    assert lines[2].endswith(r"Q<|im_end|>\n<|im_start|>assistant\n⟦A\x1b<|im_end|>⟧")


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_few_rows_are_rendered_and_all_that_are_kept_fit(read, monkeypatch, algorithm):
    rows = [PAIR | {"prompt": "é" * (n * 37 % 200), "completion": "A"} for n in range(1, 200)]
    alone = [len(CHAT.render([user(row["prompt"])])) for row in rows]
    room = 400 - {"sft": 1, "grpo": 1, "dpo": len("<think>\n\n</think>\n\nA") + 1}[algorithm]
    writers, start = [], RowWriter.__init__
    monkeypatch.setattr(RowWriter, "__init__", lambda *given: writers.append(start(*given)))
    kept = [task.statement for task in read(algorithm, rows, max_length=400)]
    assert kept == [row["prompt"] for row, size in zip(rows, alone, strict=True) if size <= room]
    assert 0 < len(rows) - len(kept) < len(writers) < len(rows) / 2
