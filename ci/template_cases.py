"""Writes the cases of ci/chat-templates: what transformers renders of some chats, and of some answers with calls.

usage: python ci/template_cases.py FOLDER_OF_TEMPLATES OUTPUT      (pip install transformers jinja2)
"""

import copy
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2.sandbox
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]


class Family(NamedTuple):
    format: str
    # What opens the assistant's turn, and the end-of-sequence token that closes it.
    start: str
    end: str
    most_calls: int = 3
    renders_calls: bool = True


CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
DEEPSEEK = ("<｜Assistant｜>", "<｜end▁of▁sentence｜>")
KIMI = Family("Kimi", "<|im_assistant|>assistant<|im_middle|>", "<|im_end|>")
GLM = Family("GLM", "<|assistant|>", "<|observation|>")
MISTRAL = Family("Mistral", "[/INST]", "</s>")
GRANITE = ("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>")
FAMILIES = {
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Family("DeepSeek", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.1": Family("DeepSeek", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.2": Family("DeepSeek DSML", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V4": Family("DeepSeek DSML", *DEEPSEEK),
    "GLM-4.6": GLM,
    "GLM-4.7-Flash": GLM,
    "google-gemma-4-31B-it": Family("Gemma 4", "<|turn>model\n", "<|tool_response>"),
    "HuggingFaceTB-SmolLM3-3B": Family("JSON lines", *CHATML, renders_calls=False),
    "ibm-granite-granite-3.3-2B-Instruct": Family("Granite 3", *GRANITE, renders_calls=False),
    "ibm-granite-granite-4.0": Family("Hermes", *GRANITE),
    "Kimi-K2-Instruct": KIMI,
    "Kimi-K2-Thinking": KIMI,
    "moonshotai-Kimi-K2": KIMI,
    "meta-llama-Llama-3.1-8B-Instruct": Family("Llama 3", "assistant<|end_header_id|>\n\n", "<|eot_id|>", 1),
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRAL,
    "mistralai-Mistral-Nemo-Instruct-2407": MISTRAL,
    "openai-gpt-oss-120b": Family("Harmony", "<|start|>assistant", "<|call|>", 1),
    "Qwen-Qwen2.5-7B-Instruct": Family("Hermes", *CHATML),
    "Qwen-Qwen3-0.6B": Family("Hermes", *CHATML),
    "Qwen3-Coder": Family("Qwen XML", *CHATML),
    "Qwen3.5-4B": Family("Qwen XML", *CHATML),
}
# These templates write a call otherwise than their models do: with its id, or with the recipient first.
NOT_AS_GENERATED = ("mistralai-Mistral-Nemo-Instruct-2407", "openai-gpt-oss-120b")
# This one writes a blank line in a call with no arguments, where a grammar forces none.
PADS_EMPTY_CALLS = "deepseek-ai-DeepSeek-V4"
# Jinja escapes HTML in text that this one adds to a `safe` value, and Baton does not.
ESCAPES_TOOLS = "meetkai-functionary-medium-v3.1"
# Texts that are special tokens in the families' vocabularies.
TOKEN = re.compile(r"<｜[^｜<>]+｜>|｜DSML｜|<\|[a-z_\"]+\|?>|<[a-z_]+\|>|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]+]")

TYPES = {"code": "string", "count": "integer", "exact": "boolean", "list": "array", "more": "object", "text": "string"}
PROPERTIES: Json = {name: {"type": kind, "description": f"It's \"{name}\""} for name, kind in TYPES.items()}
PROPERTIES["list"]["items"] = {"type": "string"}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Finds <b>今天</b>.", "parameters": parameters}}
    for name, parameters in [("find", PARAMETERS), ("find_all", {"type": "object", "properties": {}})]
]
PLAIN = {"code": "123", "count": 123, "list": ["a", "b"], "more": {"a": {"b": [1, 2.5]}}, "text": 'Say "é"\nnow'}
AWKWARD = {
    "code": "1e3",
    "count": -7,
    "exact": True,
    "list": ["a,b:c", "}]", "", 'a "b" \\'],
    "more": {"deep": [{"null": None, "no": False, "text": "null"}, [], {}], "small": 1e-07},
    "text": '\n  L\'Haÿ <b>&amp;</b> 🌦 {"a": [1]}\n\t"quoted" \\n \\\n',
}
CALLS: list[list[tuple[str, Json]]] = [[("find", PLAIN)], [("find", AWKWARD)], [("find", PLAIN), ("find_all", {})]]
REASONING = "They want it found."
QUESTION = {"role": "user", "content": "Where's Zürich?"}


def calling(calls: list[tuple[str, Json]], thinks: bool) -> Json:
    made = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    reasoning = {"reasoning_content": REASONING, "thinking": REASONING} if thinks else {}
    return {"role": "assistant", "content": "", "tool_calls": made, **reasoning}


def history(calls: list[tuple[str, Json]]) -> list[Json]:
    results = [
        {"role": "tool", "tool_call_id": f"call0000{index}", "name": name, "content": '{"°C": 3}'}
        for index, (name, _) in enumerate(calls)
    ]
    return [QUESTION, calling(calls, True), *results]


CHATS: list[Json] = [
    {"messages": [QUESTION]},
    {"messages": [{"role": "system", "content": "Be brief."}, QUESTION, {"role": "assistant", "content": "Here."}, QUESTION]},
    {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": history(CALLS[0])},
    {"messages": history(CALLS[1]), "tools": TOOLS},
    {"messages": [*history(CALLS[2]), {"role": "assistant", "content": "There."}, QUESTION], "tools": TOOLS},
]


def render(source: str, chat: Json, opens_answer: bool = True) -> str | None:
    variables = {"bos_token": "<s>", "eos_token": "</s>", **chat.get("chat_template_kwargs", {})}
    try:
        [text], _ = render_jinja_template(
            [copy.deepcopy(chat["messages"])],
            tools=chat.get("tools"),
            chat_template=source,
            add_generation_prompt=opens_answer,
            **variables,
        )
    except (jinja2.TemplateError, TypeError, ValueError, AttributeError):
        return None
    return str(text)


def as_sent(chat: Json, has_text_arguments: bool, content: str | None) -> Json:
    """OpenAI's clients send the arguments of a call as text, and null as its content."""
    sent: Json = json.loads(json.dumps(chat))
    for message in sent["messages"]:
        for call in message.get("tool_calls", []):
            message["content"] = content
            if has_text_arguments:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return sent


def chat_case(source: str, chat: Json) -> Json:
    """`prompts` has one for a call's content as an empty string and one for null, where the template takes each."""
    prompts: list[str] = []
    for as_text in (False, True):
        prompts = prompts or [it for content in ("", None) if (it := render(source, as_sent(chat, as_text, content)))]
    has_calls = any("tool_calls" in message for message in chat["messages"])
    return {"body": as_sent(chat, True, None), "messages": chat["messages"], "has_calls": has_calls, "prompts": prompts}


def answer_cases(name: str, source: str, family: Family) -> Iterator[Json]:
    """Each answer is the assistant's turn as the template renders it, less what the prompt has of it already."""
    for thinks in (False, True):
        body: Json = {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinks}}
        for calls in [calls for calls in CALLS if len(calls) <= family.most_calls]:
            whole = body | {"messages": [QUESTION, calling(calls, thinks)]}
            texts = [render(source, body), render(source, whole, False)]
            assert texts[0] and texts[1], name
            begun, turn = (str(text).split(QUESTION["content"])[-1].split(family.start, 1)[1] for text in texts)
            turn = turn.split(family.end)[0]
            if turn.startswith(begun):
                turn = turn.removeprefix(begun)
            elif "</think>" in begun:
                turn = turn.split("</think>")[-1]
            if begun.strip().endswith("<think>") and REASONING not in turn:
                # The template drops reasoning from history, but its prompt opens it.
                turn = f"{REASONING}</think>{turn.split('</think>')[-1]}"
            parts = [REASONING if REASONING in turn else "", "", calls]
            can_be_forced = calls != CALLS[1] and name not in NOT_AS_GENERATED
            can_be_forced &= name != PADS_EMPTY_CALLS or len(calls) == 1
            # Whether the template lets the next prompt begin with this one and its answer. Baton gives a call its own id.
            following = render(source, body | {"messages": [QUESTION, calling(calls, thinks), *history(calls)[2:]]})
            is_kept = str(following).startswith(texts[0] + turn) and "call00000" not in turn
            yield {"body": body, "text": turn, "parts": parts, "can_be_forced": can_be_forced, "is_kept": is_kept}


def main() -> None:
    # Some of these templates change lists, which llama.cpp and Baton allow and the sandbox of transformers does not.
    vars(jinja2.sandbox)["modifies_known_mutable"] = lambda *_: False
    templates: list[Json] = []
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        # Without the clock, which moves on before Baton renders.
        source = re.sub(r"strftime_now\(", "(", path.read_text(encoding="utf-8"))
        chats = [chat_case(source, chat) for chat in CHATS if path.stem != ESCAPES_TOOLS or "tools" not in chat]
        template: Json = {"name": path.stem, "source": source, "chats": chats}
        if family := FAMILIES.get(path.stem):
            answers = list(answer_cases(path.stem, source, family)) if family.renders_calls else []
            template |= {"format": family.format, "tokens": sorted(set(TOKEN.findall(source))), "answers": answers}
        templates.append(template)
    assert sum("format" in template for template in templates) == len(FAMILIES)
    Path(sys.argv[2]).write_text(json.dumps(templates))
    renders = sum(any(chat["prompts"] for chat in template["chats"]) for template in templates)
    print(f"transformers renders {renders} of {len(templates)} templates")


if __name__ == "__main__":
    main()
