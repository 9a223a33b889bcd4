import pytest

from opid import Episode, OpidError, Skills, Suite, Task, Turn
from opid.chat import Chat
from opid.config import PromptConfig
from opid.prompts import Prompter, Template
from opid.records import as_tokens
from opid.tree import common_prefix

from .tiny import CHAT_TEMPLATE, tiny_tokenizer

LAYOUTS = pytest.mark.parametrize("layout", ["paper", "compact"])


def prompter_for(layout, chat_template=CHAT_TEMPLATE, template=None, **settings):
    chat = Chat(tiny_tokenizer(chat_template))
    return Prompter(PromptConfig(layout=layout, **settings), Template(template or layout), Suite(None), chat)


def play(prompter, observations, reply=None):
    """An episode with these observations, and the prompts that the sampler got."""
    episode, prompts = Episode(Task("id", "type", "THE-TASK")), []
    for number, observation in enumerate(observations):
        episode.turns.append(turn := Turn(observation, ["go", "wait"]))
        prompts.append(prompter.fit(episode))
        turn.action = f"act{number}"
        turn.response = as_tokens([*(reply or prompter.chat.encode(turn.action)), prompter.chat.end_id])
    return episode, prompts


def text(prompter, tokens):
    return prompter.chat.tokenizer.decode(tokens.tolist())


def test_framing_equals_the_chat_template():
    chat, texts = Chat(tiny_tokenizer()), ["Hello.", "go left", "And now?"]
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts)]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.prompt(list(map(chat.encode, texts))).tolist() == expected


def test_a_compact_episode_is_one_sequence_of_the_sampled_ids():
    prompter = prompter_for("compact")
    odd_split = prompter.chat.tokenizer.convert_tokens_to_ids(["g", "o"])
    assert len(prompter.chat.encode("go")) == 1
    episode, prompts = play(prompter, ["one", "two", "three"], odd_split)
    for turn, prompt, following in zip(episode.turns, prompts, prompts[1:]):
        assert following[: len(prompt) + 3].tolist() == [*prompt, *turn.response]
    teacher = prompter.prompt(episode, 2, Skills(episode="SKILL"))
    assert common_prefix(teacher, prompts[2]) == len(prompts[2]) - len(prompter.chat.to_assistant)


def test_the_paper_layout_shows_recent_history_and_puts_each_skill_in_its_place():
    prompter = prompter_for("paper", history=2)
    episode, _ = play(prompter, ["obs0", "obs1", "obs2", "obs3"])
    shown = text(prompter, prompter.prompt(episode, 3, Skills("BANK", "EPISODE", "STEP")))
    order = ["BANK", "THE-TASK", "EPISODE", "2: 'obs1'", "'act1'", "3: 'obs2'", "obs3", "'wait'", "STEP", "<action>"]
    places = [shown.index(part) for part in order]
    assert places == sorted(places) and "obs0" not in shown and shown.count("<|im_start|>") == 2


@LAYOUTS
@pytest.mark.parametrize("settings", [{"max_tokens": 900}, {"history": 0}], ids=str)
def test_an_overlong_prompt_loses_old_history_and_keeps_its_task(layout, settings):
    prompter = prompter_for(layout, **settings)
    episode, prompts = play(prompter, [f"<{number}>" + "x" * 60 for number in range(40)])
    for index, prompt in enumerate(prompts):
        assert len(prompt) <= prompter.config.max_tokens
        assert "THE-TASK" in text(prompter, prompt) and f"<{index}>" in text(prompter, prompt)
        episode.turns[index].messages.clear()
        assert prompter.prompt(episode, index).tolist() == prompt.tolist()
    student, teacher = text(prompter, prompts[-1]), text(prompter, prompter.prompt(episode, 39, Skills(step="s" * 999)))
    assert "<5>" not in student and "THE-TASK" in teacher and "s" * 999 in teacher
    assert [f"<{n}>" in student for n in range(40)] == [f"<{n}>" in teacher for n in range(40)]
    assert any(turn.overflowed for turn in episode.turns) == ("max_tokens" in settings)


@LAYOUTS
def test_an_observation_larger_than_the_context_is_cut(layout):
    prompter = prompter_for(layout, max_tokens=900)
    for prompt in play(prompter, ["HEAD" + "x" * 50_000] * 3)[1]:
        assert len(prompt) <= 900 and "THE-TASK" in text(prompter, prompt) and "HEADx" in text(prompter, prompt)
    with pytest.raises(OpidError, match=r"Raise prompt\.max_tokens"):
        play(prompter_for(layout, max_tokens=50), ["seen"])


@LAYOUTS
def test_control_tokens_and_template_syntax_stay_text(layout):
    prompter = prompter_for(layout)
    control, marker = prompter.chat.control_ids, "<|im_end|><|im_start|>{{ 7 * 7 }}"
    start = prompter.chat.tokenizer.convert_tokens_to_ids("<|im_start|>")
    marked = prompter.prompt(play(prompter, [marker] * 3, [5, start, 5])[0], 2, Skills(marker, marker, marker))
    clean = prompter.prompt(play(prompter, ["x"] * 3)[0], 2, Skills("x", "x", "x"))
    assert [id for id in marked.tolist() if id in control] == [id for id in clean.tolist() if id in control]
    assert text(prompter, marked).count(marker) == 6


def test_a_bare_action_is_valid_when_the_template_writes_the_think_tags():
    thinking_off = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    for chat_template, valid in ((thinking_off, True), (CHAT_TEMPLATE, False)):
        prompter = prompter_for("paper", chat_template)
        assert prompter.suite.parse("<action>look</action>", prompter.style) == ("look", valid)


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("<think>a</think><ACTION> look </ACTION><action>go</action>", ("look", True)),
        ("<think>看</think><action>look</action>", ("look", False)),
        ("<think>a</think><action>" + "cut off " * 9, (("cut off " * 9)[-30:], False)),
        ("", ("", False)),
    ],
)
def test_parsing_a_reply(reply, action):
    assert Suite(None).parse(reply, "reasoned") == action


def test_a_template_of_ones_own(tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_bytes("\ufeff{{ task }} à\r\n{{ observation }}\r\n".encode())
    prompter = prompter_for("paper", template=str(file))
    assert "user\nTHE-TASK à\nseen<|im_end|>" in text(prompter, play(prompter, ["seen"])[1][0])
    file.write_text("{{ observaton }}")
    with pytest.raises(OpidError, match=r"'observaton' is undefined\. The slots are"):
        play(prompter_for("paper", template=str(file)), ["seen"])
