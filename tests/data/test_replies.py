import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from drgrpo.data import encode_prompts
from drgrpo.data.replies import SftConfig
from drgrpo.data.reply_tokens import ReplyEncoder
from drgrpo.experiments.toy_model import byte_tokenizer
from drgrpo.train.demonstrations import read_sft_job
from drgrpo.train.prompts import read_examples
from drgrpo.utils.errors import UsageError
from tests.models import SMOLLM2
from tests.training import write_examples

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
IM_END, EOT = "<|im_end|>", "<|eot_id|>"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


# The second reply repeats the user's words, so a search for its text would find theirs.
CHAT = chat("Hi", "Hello, you.", "Say: héllo", "héllo", "2 + 2?", "4", system="Be brief.")
REPLIES = ["Hello, you.", "héllo", "4"]


def tokenizer_of(template, eos):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": eos, "bos_token": "<|begin_of_text|>"})
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return tokenizer


def rows_of(row, tokenizer, eos_ids=None, **settings):
    config = SftConfig(**settings)
    encoder = ReplyEncoder(tokenizer, eos_ids or [tokenizer.eos_token_id], config, None)
    return next(encoder.encode(read_examples([row], config)))


def turns_of(rows, tokenizer):
    """The text before each run of trained tokens, and the run's own."""
    for tokens, is_reply in rows:
        starts = [place for place in range(1, len(tokens)) if is_reply[place] and not is_reply[place - 1]]
        for start in starts:
            end = next((place for place in range(start, len(tokens)) if not is_reply[place]), len(tokens))
            yield tokens[:start].tolist(), tokenizer.decode(tokens[start:end])


def trained(rows, tokenizer):
    return [text for _, text in turns_of(rows, tokenizer)]


def assert_each_reply_follows_its_prompt(rows, tokenizer, **settings):
    prompts = [{"prompt": CHAT[:place]} for place in (2, 4, 6)]
    expected = encode_prompts(prompts, tokenizer, max_prompt_length=None, **settings).ids
    assert [ids for ids, _ in turns_of(rows, tokenizer)] == expected


@pytest.mark.parametrize(("template", "eos"), [("qwen2_5", IM_END), ("llama3", EOT), ("llama3_2", EOT)])
def test_the_loss_is_on_each_reply_and_its_eos(template, eos):
    tokenizer = tokenizer_of(template, eos)
    rows = rows_of({"messages": CHAT}, tokenizer)
    assert len(rows) == 1
    assert trained(rows, tokenizer) == [reply + eos for reply in REPLIES]
    assert_each_reply_follows_its_prompt(rows, tokenizer)


@pytest.mark.hub
def test_smollm2():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    rows = rows_of({"messages": CHAT}, tokenizer)
    assert trained(rows, tokenizer) == [reply + IM_END for reply in REPLIES]
    assert rows[0].tokens.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
    assert_each_reply_follows_its_prompt(rows, tokenizer)

    # Together, "lar" and "gest" are one token. The prompt keeps the ids that `train` would give it.
    (context, reply), *_ = turns_of(
        rows_of({"prompt": "the lar", "completion": "gest"}, tokenizer, chat_template="never"), tokenizer
    )
    assert (context, reply) == (tokenizer("the lar")["input_ids"], "gest" + IM_END)


@pytest.mark.parametrize(("kwargs", "opening"), [(None, EMPTY_THOUGHT), ({"enable_thinking": False}, "")])
def test_qwen3_learns_each_reply_after_the_history_that_it_will_see(kwargs, opening):
    tokenizer = tokenizer_of("qwen3", IM_END)
    rows = rows_of({"messages": CHAT}, tokenizer, chat_template_kwargs=kwargs)
    assert trained(rows, tokenizer) == [opening + reply + IM_END for reply in REPLIES]
    assert_each_reply_follows_its_prompt(rows, tokenizer, chat_template_kwargs=kwargs)


def test_thinking_that_a_template_drops_later_is_still_learned():
    tokenizer, thought = tokenizer_of("qwen3", IM_END), "<think>\nHm.\n</think>\n\n"
    row = {"messages": chat("a", thought + "b", "c", thought + "d")}
    rows = rows_of(row, tokenizer)
    assert trained(rows, tokenizer) == [f"{thought}b{IM_END}", f"{thought}d{IM_END}"]
    assert tokenizer.decode(rows[1].tokens).count("Hm.") == 1
    with pytest.raises(UsageError, match="does not render"):
        rows_of(row, tokenizer, chat_template_kwargs={"enable_thinking": False})


def test_a_template_that_drops_the_reply_is_refused():
    with pytest.raises(UsageError, match="does not render"):
        rows_of({"messages": CHAT}, tokenizer_of("smolvlm", IM_END))


def calling(calls, content=None):
    return {"messages": [*chat("1 + 1?"), {"role": "assistant", "content": content, "tool_calls": calls}]}


@pytest.mark.parametrize("content", [None, "", "Let me see."])
def test_a_template_that_drops_tool_calls_is_refused(content):
    tokenizer = tokenizer_of("qwen2_5", IM_END)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + '<|im_end|>' }}{% endfor %}"
    with pytest.raises(UsageError, match="leaves out a reply's tool_calls"):
        rows_of(calling([{"name": "add", "arguments": {}}], content), tokenizer)


@pytest.mark.parametrize(
    "call",
    [
        {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}},
        {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}},
        {"name": "add", "arguments": '{"a":1}'},
    ],
    ids=["transformers", "OpenAI", "flat"],
)
def test_a_tools_call_is_learned_and_its_result_is_not(call):
    tokenizer = tokenizer_of("qwen2_5", IM_END)
    messages = [*chat("1 + 1?"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    row = {"messages": [*messages, *chat("", "Two.", "Thanks")[1:]], "tools": json.dumps([{"name": "schema of add"}])}
    rows = rows_of(row, tokenizer)
    expected = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert trained(rows, tokenizer) == [expected + IM_END, "Two." + IM_END]
    assert "schema of add" in tokenizer.decode(rows[0].tokens) and "Thanks" not in tokenizer.decode(rows[0].tokens)


def test_a_reply_ends_where_the_engine_would_stop():
    tokenizer, row = tokenizer_of("qwen2_5", IM_END), {"prompt": "a", "completion": "b"}
    tokenizer.eos_token, im_end = "<|endoftext|>", tokenizer.eos_token_id
    assert trained(rows_of(row, tokenizer, [0, im_end]), tokenizer) == ["b" + IM_END]
    assert trained(rows_of(row, tokenizer, [0]), tokenizer) == [f"b{IM_END}\n<|endoftext|>"]
    assert trained(rows_of(row | {"completion": "b" + IM_END}, tokenizer, [im_end]), tokenizer) == ["b" + IM_END]
    with pytest.raises(UsageError, match="goes on after"):
        rows_of(row | {"completion": f"b{IM_END}c"}, tokenizer, [im_end])


SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "worked"}]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"question": "q", "answer": "worked"}, {}),
        ({"problem": "q", "Solution": "worked", "answer": "4"}, {}),
        ({"prompt": "q", "solution": "other", "trace": "worked"}, {"answer_column": "trace"}),
        ({"prompt": chat("shot", "given", "q"), "completion": chat("", "worked")[1:]}, {}),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "response": "worked"}, {}),
        ({"prompt": "q", "completion": "worked"}, {"chat_template": "never", "system_prompt": "Be brief."}),
        ({"conversations": SHAREGPT}, {"system_prompt": "Be brief."}),
        ({"messages": chat("", "Welcome!", "q", "worked")[1:], "answer": "4"}, {}),
    ],
)
def test_forms_of_a_solution(row, settings):
    tokenizer, config = tokenizer_of("qwen2_5", IM_END), SftConfig(**settings)
    options = {"system_prompt": config.system_prompt, "chat_template": config.chat_template}
    prompts = encode_prompts(read_examples([row], config), tokenizer, max_prompt_length=None, **options)
    assert list(turns_of(rows_of(row, tokenizer, **settings), tokenizer)) == [(prompts.ids[0], "worked" + IM_END)]


def test_a_long_example_is_left_out_whole():
    row, limits = {"prompt": "ab", "completion": "cde"}, {"max_prompt_length": 4}
    assert len(rows_of(row, byte_tokenizer(), max_completion_length=2, **limits)[0].tokens) == 6
    assert rows_of(row, byte_tokenizer(), max_completion_length=1, **limits) == []


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"messages": chat("a", "b")}, {"messages": chat("a")}, "line 2 has no reply"),
        ({"messages": chat("a", "b")}, {"messages": chat("a", " ")}, "line 2: a reply is empty"),
        ({"messages": chat("a", "b")}, calling([{"name": "f", "arguments": "{a"}]), "line 2: tool_calls must be"),
        ({"messages": chat("a", "b")}, calling([{"arguments": {}}]), "line 2: tool_calls must be"),
        ({"messages": chat("a", "b")}, calling("f(1)"), "line 2: tool_calls must be"),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a"}, "line 2: a reply is empty"),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": {"b": 1}}, "line 2: the solution must"),
        ({"prompt": "a", "reply": "b"}, {"prompt": "a", "reply": "b"}, "training data has no reply.*--answer-column"),
    ],
)
def test_a_row_with_nothing_to_learn_is_named(tmp_path, good, bad, message):
    with pytest.raises(UsageError, match=message):
        read_sft_job(SftConfig(model="m", train_data=write_examples(tmp_path / "d.jsonl", [good, bad])))
