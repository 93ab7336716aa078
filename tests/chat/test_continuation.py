import random

import pytest
from support.chats import QWEN, chat_for

from patchgym.agents.tool import TOOLS
from patchgym.chat.continuation import Continuation
from patchgym.chat.messages import assistant, normalise, system, tool_result, user
from patchgym.chat.template import Chat, ChatSettings

NUMBERING = (
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


@pytest.mark.parametrize("template", ["smollm2", *QWEN, "numbering"])
def test_every_prompt_is_the_templates_own(template, tmp_path):
    (path := tmp_path / "numbering.jinja").write_text(NUMBERING)
    chat = chat_for("smollm2" if template == "numbering" else template)
    chat = Chat(chat.tokenizer, ChatSettings(template=path)) if template == "numbering" else chat
    rng, writer, tools = random.Random(0), Continuation(chat), chat.escape_tools(TOOLS)
    messages = [system("Work."), user("Repair it.")]
    for turn in range(40):
        assert writer.write(list(messages), tools) == chat.write(messages, tools)
        calls = [("shell", {"command": f"ls {n}"}) for n in range(rng.choice([0, 1, 1, 1, 2]))]
        reply = assistant(f"Step {turn}.", *calls) | {"reasoning_content": rng.choice(["", "Hm."])}
        results = [tool_result(f"call_{n}", f"output {turn}") for n in range(len(calls))]
        messages += map(chat.escape, normalise([reply, *(results or [user("Go on.")])]))
    assert writer._count > 16 or template == "numbering"
