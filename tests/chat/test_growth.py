"""A call's cost follows what is new in it. Operations and ids are counted; nothing is timed."""

import pickle
from collections import OrderedDict

import pytest
from support.chats import chat_for, scripted_model, written

from patchgym.agents.tool import ToolAgent
from patchgym.chat.history import History
from patchgym.chat.messages import assistant, system, user
from patchgym.errors import BudgetSpent, InputError
from patchgym.records import Episode, ShellResult, Task


class Talkative:
    commands = 0

    async def run(self, command):
        self.commands += 1
        return ShellResult(0, f"output of command {self.commands}\n" * 10)


def spy(monkeypatch, owner, name):
    """The first argument of each call."""
    seen, original = [], getattr(owner, name)
    watching = lambda first, *more, **named: seen.append(first) or original(first, *more, **named)  # noqa: E731
    monkeypatch.setitem(vars(owner), name, watching)
    return seen


def looking(chat, **budgets):
    return scripted_model(
        chat, [written(chat, assistant("", ("shell", {"command": "ls"})))], **budgets
    )[0]


async def play(model):
    with pytest.raises(BudgetSpent, match="calls"):
        await ToolAgent()(Task(id="t", statement="Repair it."), Talkative(), model)
    return Episode(id="e", task_id="t", calls=model.calls)


async def test_a_call_renders_and_reads_little_but_its_new_messages(monkeypatch):
    chat = chat_for()
    model = looking(chat, calls=30)
    rendered, escaped = spy(monkeypatch, chat, "write"), spy(monkeypatch, chat, "escape")
    await play(model)
    assert sum(map(len, rendered)) < 6 * 31 and len(escaped) == 2 + 3 * 30


@pytest.mark.parametrize("thinking", [True, False], ids=["extended", "rewritten"])
async def test_prompts_are_held_and_tokenised_once_without_a_shared_cache(thinking, monkeypatch):
    chat = chat_for("qwen3", thinking)
    model = looking(chat, calls=30)
    monkeypatch.setattr(chat.codec, "_cached", chat.codec._encode)  # as among many episodes
    encoded = spy(monkeypatch, chat.tokenizer, "encode")
    episode = await play(model)
    last = episode.calls[-1].prompt_ids
    assert 0 < len("".join(encoded)) < 1.6 * len(chat.decode(last))

    stored = Episode.model_validate_json(episode.model_dump_json())
    forms = 1 if thinking else 2  # a turn as it was asked, and as the template rewrites it
    for copy in (episode, stored, pickle.loads(pickle.dumps(episode))):
        held = {id(piece): len(piece) for call in copy.calls for piece in call.prompt_ids.pieces}
        assert copy == episode and sum(held.values()) < 1.2 * forms * len(last)


async def test_compaction_does_not_render_once_for_each_dropped_turn(monkeypatch):
    chat = chat_for()
    model = looking(chat, calls=70, context=9000)
    rendered = spy(monkeypatch, chat, "write")
    episode = await play(model)
    [restart] = [call for call in episode.calls[1:] if call.continues is None]
    assert 0.45 * 9000 < len(restart.prompt_ids) < 0.55 * 9000
    assert len(rendered) <= 71 + 9 + 4  # the calls, the search, and the checks of continuations


async def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(monkeypatch):
    chat = chat_for()
    model, _ = scripted_model(chat, ["Yes"], context=1000)
    encoded = spy(monkeypatch, chat.tokenizer, "encode")
    messages = [user("word " * 200_000)]
    assert model.room(messages) < 0
    with pytest.raises(BudgetSpent, match="context"):
        await model.chat(messages)
    assert 0 < len("".join(encoded)) < 50_000


async def test_a_long_text_of_few_tokens_keeps_its_exact_ids():
    chat, messages = chat_for(), [user(("-" * 640 + "\n") * 70)]
    ids = chat.render(messages)
    model, _ = scripted_model(chat, ["Yes"], context=len(ids) + 1)
    await model.chat(messages)
    assert model.calls[0].prompt_ids == ids


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_what_an_agent_changes_in_place_is_read_again(kind):
    chat = chat_for("qwen3")
    history, arguments, tool = History(chat), kind(a=1, b=2), kind(name="act")
    messages = [user("Go"), assistant("", ("act", arguments)), user("More")]
    changes = [
        lambda: None,
        lambda: arguments.update(a=True),
        lambda: arguments.update(a=arguments.pop("a")),
        lambda: messages[0].update(content="Stop"),
        lambda: tool.update(name="other"),
        lambda: messages.append(system("Late")),
        messages.pop,
    ]
    before = None
    for change in changes:
        change()
        ids = history.prompt(messages, [tool]).ids
        assert before != ids == chat.render(messages, [tool])
        before = ids


def test_messages_that_come_one_by_one_render_as_they_do_together():
    chat = chat_for()
    history, messages = History(chat), [system("A"), system("B"), user("C"), system("D")]
    for count in range(1, 5):
        assert history.prompt(messages[:count]).ids == chat.render(messages[:count])
    with pytest.raises(InputError, match="message 5: unknown role"):
        history.prompt([*messages, user("E"), {"role": "robot"}])
    assert history.prompt([*messages, user("F")]).ids == chat.render([*messages, user("F")])


def test_a_refused_prompt_is_refused_again():
    history = History(chat_for("qwen3_5_think"))
    history.prompt([user("Go")])
    for _ in range(2):
        with pytest.raises(InputError, match="No user query"):
            history.prompt([system("alone")])


async def test_a_prompt_that_differs_only_far_from_its_end_reuses_no_ids():
    chat = chat_for("qwen3")
    model, _ = scripted_model(chat, ["Yes"])
    messages = [user("Go on. " * 50)]
    messages += [(await model.chat(messages, tools=[{"name": "one"}])).message, user("More")]
    await model.chat(messages, tools=[{"name": "two"}])
    assert model.calls[1].prompt_ids == chat.render(messages, [{"name": "two"}])
