import re

from support.chats import chat_for, scripted_episode, written

from patchgym.chat.messages import assistant
from patchgym.records import Task


async def test_an_agent_is_paid_for_the_flag_and_no_stored_record_holds_it():
    task = Task(
        id="puzzle", kind="flag", statement="Decode it.", setup={"setup.sh": b"base64 > it"}
    )
    chat, seen = chat_for("qwen3"), []

    def model(prompt):
        seen[:] = re.findall(r"flag\{\w+\}", prompt)
        look, answer = ("shell", {"command": "base64 -d it"}), ("submit", {"answer": "".join(seen)})
        return written(chat, assistant("", answer if seen else look))

    outcome, _ = await scripted_episode(
        {"agent": {"name": "tool"}, "budgets": {"calls": 3}}, task, chat, model
    )
    assert (outcome.grade.reward, len(outcome.episode.calls)) == (1, 2)
    assert seen[0] in chat.decode(outcome.episode.calls[1].sampled_ids), "it can be trained on"
    stored = outcome.model_validate_json(outcome.model_dump_json())
    assert seen[0][5:-1] not in stored.model_dump_json()
    assert not any(call.prompt_ids or call.sampled_ids for call in stored.episode.calls)
