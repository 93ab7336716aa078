"""From the forms that data comes in to the tokens that are trained on."""

import datasets
import pandas
import pytest
from support.tiny_models import tiny_tokenizer
from support.toolbox import small_config, train_small

import patchgym
from patchgym import InputError
from patchgym.chat.messages import assistant, system, user
from patchgym.chat.template import Chat
from patchgym.config.recipe import algorithm_named
from patchgym.data import files
from patchgym.data.tasks import DataSettings, read_tasks
from patchgym.tasks.store import TaskFile
from patchgym.training.batches import example_of

CHAT = Chat(tiny_tokenizer())
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
TALKS = [{"messages": [user(f'Is "{n}, é"\nodd?'), assistant("no" * n)]} for n in (1, 2)]


def sides(task, takes):
    example = example_of(task, takes, CHAT, 2048)
    return example if takes == "pairs" else [example]


def tasks(algorithm, **settings):
    return [
        task for _, task in read_tasks(DataSettings(**settings), algorithm_named(algorithm).takes)
    ]


def shown(algorithm, row, **settings):
    """Each token row as text, with its trained part in brackets."""
    [task] = tasks(algorithm, rows=[row], **settings)
    return [
        f"{CHAT.decode(each.tokens[:start])}[{CHAT.decode(each.tokens[start:])}]"
        for side in sides(task, algorithm_named(algorithm).takes)
        for each in side
        for start in each.positions[:1]
    ]


def test_every_form_gives_the_same_tasks(tmp_path):
    dataset, frame = datasets.Dataset.from_list(TALKS), pandas.DataFrame(TALKS)
    dataset.to_json(tmp_path / "a.jsonl")
    dataset.to_csv(tmp_path / "numpy.csv")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_csv(tmp_path / "literal.csv")
    expected = tasks("sft", rows=TALKS)
    assert [list(task.messages) for task in expected] == [row["messages"] for row in TALKS]
    for path in tmp_path.iterdir():
        assert tasks("sft", path=str(path)) == expected, path
    for rows in (dataset, dataset.to_iterable_dataset(), iter(TALKS)):
        assert tasks("sft", rows=rows) == expected


def test_training_and_evaluation_take_their_own_splits(model, tmp_path):
    parts = {"train": TALKS[:1], "test": TALKS[1:]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    both.save_to_disk(tmp_path / "saved")
    config = small_config(model, tmp_path / "run")
    expected = pytest.approx(patchgym.evaluate("sft", pandas.DataFrame(TALKS[1:]), config))
    for number, data in enumerate((both, tmp_path / "saved")):
        config.output_dir = tmp_path / str(number)
        assert patchgym.evaluate("sft", data, config) == expected
        result = train_small("sft", config, data, eval_data=data)
        assert result.scores["start"] == expected
        assert [task.split for task in TaskFile(result.run_path / "tasks.jsonl")] == [
            "train",
            "validation",
        ]


def test_gsm8k(model, tmp_path, monkeypatch):
    """The download is a stand-in. It serves invented rows in GSM8K's layout."""

    def download(name, folder, revision, split):
        assert (name, folder) == ("openai/gsm8k", "main")
        return files.data_files(tmp_path / "main", split=split)

    for split, n in (("train", 600), ("test", 4)):
        row = {"question": f"Twice {n}?", "answer": f"It is <<2*{n}={2 * n}>>so.\n#### {2 * n:,}"}
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / f"main/{split}-00000.parquet")
    monkeypatch.setattr(files, "_download", download)
    [worked] = tasks("sft", preset="gsm8k")
    assert worked.columns["completion"] == [assistant("It is so.\n#### 1,200")]

    config = small_config(model, tmp_path / "run")
    result = patchgym.train("grpo", "gsm8k", config, eval_data="gsm8k")
    stored = TaskFile(result.run_path / "tasks.jsonl")
    answers = {task.split: task.columns["answer"] for task in stored}
    assert answers == {"train": "1,200", "validation": "8"}
    on_test = patchgym.evaluate("grpo", "gsm8k", config, rewards=lambda texts, answer: answer)
    assert on_test["reward"] == 8


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "4"},
        {" Prompt": "Q", "COMPLETION": 4, "messages": None, "system": float("nan")},
        {"prompt": [user("Q")], "completion": [assistant("4")]},
        {"prompt": '[{"role": "user", "content": "Q"}]', "completion": assistant("4")},
        {"messages": [user("Q"), assistant("4")]},
    ],
)
def test_sft_trains_on_the_answer_alone(row):
    assert shown("sft", row) == [ASKED + "[4<|im_end|>]"]


def test_a_conversation_trains_every_reply_but_a_prompt_none():
    talk = [user("Q"), assistant("A"), user("R"), assistant("B")]
    first, second = shown("sft", {"messages": talk})
    assert first == ASKED + "[A<|im_end|>]" and second.endswith("assistant\n[B<|im_end|>]")
    assert shown("sft", {"prompt": talk[:3], "completion": "B"}) == [second]


def test_text_is_plain_unless_a_template_wrote_it():
    assert (
        shown("sft", {"text": "ab"}) == shown("sft", {"text": "ab<|im_end|>"}) == ["a[b<|im_end|>]"]
    )

    def ends(text):
        [row] = example_of(tasks("sft", rows=[{"text": text}])[0], "completions", CHAT, 2048)
        return row.tokens.count(CHAT.tokenizer.eos_token_id)

    assert (ends("a <|im_end|> b"), ends(ASKED + "A<|im_end|>\n")) == (1, 2)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": "B"},
    ],
)
def test_pairs(row):
    assert shown("dpo", row) == [ASKED + "[A<|im_end|>]", ASKED + "[B<|im_end|>]"]


def test_renamed_columns_and_a_system_message():
    row = {"Question": "Q", "rules": "S", "gold": 7, "level": 2}
    columns = {"prompt": "question", "system": "rules", "answer": "gold"}
    [task] = tasks("grpo", rows=[row], columns=columns)
    assert task.messages == (system("S"), user("Q"))
    assert (task.columns["answer"], task.columns["level"]) == (7, 2)
    with pytest.raises(InputError, match="no 'questoin'; did you mean 'Question'"):
        tasks("grpo", rows=[row], columns={"prompt": "questoin"})


@pytest.mark.parametrize(
    ("algorithm", "text", "message"),
    [
        ("sft", "prompt,completion\nQ,A\nR, \n", "line 3: .*empty here: completion"),
        ("sft", "question,answer\nQ,A\n", "line 2: .*has question, answer.*rename"),
        ("reward", "question,chosen,rejected\nQ,A,B\n", "rename"),
        ("grpo", 'prompt,answer\n"[{""role"": ""user"",",1\n', "line 2: prompt must be a list"),
        ("sft", "messages,id\nhello,1\n", "messages must be a list"),
    ],
)
def test_a_bad_row_is_named(tmp_path, algorithm, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match=f"rows.csv.*{message}"):
        tasks(algorithm, path=str(tmp_path / "rows.csv"))


def test_a_prompt_is_on_one_side_of_the_split(caplog):
    rows = [{"prompt": f"Q{n % 50}"} for n in range(100)]
    splits = [task.split for task in tasks("grpo", rows=rows, eval_fraction=0.3)]
    assert splits[:50] == splits[50:] and 10 < splits.count("validation") < 50
    assert not caplog.text
    tasks("grpo", rows=rows, eval_rows=rows[:3])
    assert "3 held-out rows have a prompt that is also trained on" in caplog.text


@pytest.mark.parametrize(("algorithm", "kept"), [("sft", 3), ("dpo", 1), ("grpo", 3)])
def test_rows_that_do_not_fit_are_dropped_and_counted(model, tmp_path, caplog, algorithm, kept):
    short = {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}
    long = short | {"prompt": "Q" * 50}
    rows = [short, short | {"completion": "A" * 50, "chosen": "A" * 50}, short | {"chosen": "B"}]
    config = small_config(model, tmp_path, max_length=40)
    with pytest.raises(InputError, match=r"no usable row: 1 with .* 40.*Raise max_length"):
        train_small(algorithm, config, [long])
    stored = TaskFile(train_small(algorithm, config, [long, *rows]).run_path / "tasks.jsonl")
    assert (len(stored), sum(stored.manifest["dropped"].values())) == (kept, 4 - kept)
    assert f"dropped {4 - kept} of 4 rows" in caplog.text
