"""Chat templates in the styles of five model families, tokenizers with different habits, and drawn conversations."""

import json
from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from actstore.corpus import SAMPLE, load_corpus

_CALLS = "{% for call in m.tool_calls or [] %}"
_CALL_AS_JSON = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
STYLES = {
    "llama3": "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|header|>{{ m.role }}<|/header|>\n\n"
    "{{ m.content | trim }}" + _CALLS + _CALL_AS_JSON + "{% endfor %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant<|/header|>\n\n{% endif %}",
    "qwen3": _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ m.content }}"
    + _CALLS + "<tool_call>\n" + _CALL_AS_JSON + "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    "gemma": "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}"
    + _CALLS + "[TOOL_CALLS]" + _CALL_AS_JSON + "{% endfor %}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}",
    "gpt-oss": "{% set last = namespace(name='') %}" + _TOOLS + "{% for m in messages %}{% if m.tool_calls %}"
    "{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}<|start|>assistant to=functions."
    "{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>"
    "{{ m.content }}<|end|>{% elif m.role == 'assistant' %}{% if m.thinking and loop.last %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
}  # fmt: skip
_MARKS = "<|header|> <|/header|> <|eot|> <|im_start|> <|im_end|> <start_of_turn> <end_of_turn> [INST] [/INST]"
_MARKS += " [TOOL_CALLS] <|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>"
# Whether a tokenizer puts a space before a string, and the special tokens that it puts around one.
HABITS = {"plain": (False, "$A"), "bos": (False, "<s> $A"), "space": (True, "<s> $A"), "eos": (True, "<s> $A </s>")}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}]
_WORDS = ["the", "cat", "ran", "naïve", "3.5", "(so)", "it's", "user", "two  spaces", "a\nb"]


def chat_tokenizer(style, habit="plain", special=()):
    adds_space, around = HABITS[habit]
    tokenizer = Tokenizer.from_str(_trained(adds_space))
    tokenizer.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.add_special_tokens([*_MARKS.split(), *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=STYLES.get(style, style)
    )


def draw_chat(draw, ends_with):
    """A row as a log has it, and the arguments of `apply_chat_template` that a server would make of it."""

    def said(role, **fields):
        return {"role": role, "content": " ".join(["A", *draw.choices(_WORDS, k=draw.randint(1, 4))]), **fields}

    def calling(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "cold"}]

    row, served = {}, {"conversation": []}
    if draw.random() < 0.5:
        served["conversation"].append(said("system"))
        row["system"] = served["conversation"][0]["content"]
    if draw.random() < 0.5:
        row["chat_template_kwargs"] = {"enable_thinking": False}
        served["enable_thinking"] = False
    logged = [said("user"), said("assistant", reasoning_content="hm")] * draw.randint(0, 1) + [said("user")]
    served["conversation"] += logged
    if draw.random() < 0.5:
        row["tools"] = served["tools"] = TOOLS
        logged = logged + calling(json.dumps({"city": "Oslo"}))
        served["conversation"] += calling({"city": "Oslo"})
    if ends_with == "assistant":
        logged = [*logged, said("assistant", reasoning_content="let me see")]
        served["conversation"].append(logged[-1])
    return row | {"messages": logged}, served


@cache
def _trained(adds_space):
    texts = load_corpus(SAMPLE).texts["text"][:100].tolist()
    tokenizer = Tokenizer(models.BPE())
    if adds_space:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "ï"]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()
