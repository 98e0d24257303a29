"""Edits and patches by plain hooks, one text at a time."""

import re
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import transformers

from tests.support.models import byte_level_tokenizer, tiny_config, wordpiece_tokenizer

# Each family's blocks, then within one: the output projection, what attention adds, and what the MLP adds.
_PLACES = {
    "gpt2": (r"h\.", "attn.c_proj", "attn.c_proj", "mlp"),
    "olmo2": (r"layers\.", "self_attn.o_proj", "post_attention_layernorm", "post_feedforward_layernorm"),
    "mixtral": (r"layers\.", "self_attn.o_proj", "self_attn.o_proj", "mlp"),
    "bert": (r"layer\.", "attention.output.dense", "attention.output.dense", "output.dense"),
}
_PLACES["gemma2"] = _PLACES["olmo2"]


def save_with_head(folder, family):
    torch.manual_seed(0)
    if family == "bert":
        model, tokenizer = transformers.AutoModelForMaskedLM.from_config(tiny_config(family)), wordpiece_tokenizer()
        tokenizer.add_special_tokens({"mask_token": "[MASK]"})
        model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    else:
        config = tiny_config("llama", model_type=family) if family == "mixtral" else tiny_config(family)
        model, tokenizer = transformers.AutoModelForCausalLM.from_config(config), byte_level_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Hooked:
    def __init__(self, folder):
        self.is_masked = transformers.AutoConfig.from_pretrained(folder).model_type == "bert"
        kind = transformers.AutoModelForMaskedLM if self.is_masked else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, attn_implementation="eager").eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids(self, text, **options):
        return self.tokenizer(text, **options)["input_ids"]

    @contextmanager
    def changing(self, component, layers, change):
        """`change` takes and gives (1, token, dim) values."""

        def first_changed(values):
            return (change(values[0]), *values[1:]) if isinstance(values, tuple) else change(values)

        blocks, *inner = _PLACES[self.model.config.model_type]
        ending = "." + inner[("attn", "attn_out", "mlp_out").index(component)] if component != "resid" else ""
        with ExitStack() as hooks:
            for layer in layers:
                name = f"{blocks}{max(layer - 1, 0)}{ending}$"
                module = next(module for path, module in self.model.named_modules() if re.search(name, path))
                if component == "attn" or layer == 0:
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: first_changed(inputs)))
                else:
                    hooks.enter_context(module.register_forward_hook(lambda _, __, output: first_changed(output)))
            yield

    def logprobs(self, ids):
        return self.model(input_ids=torch.tensor([ids])).logits[0].double().log_softmax(-1)

    def answer_logprob(self, text, answer):
        ids, of_answer = self.ids(text), self.ids(answer, add_special_tokens=False)
        if self.is_masked:
            first = ids.index(self.tokenizer.mask_token_id)
            logprobs = self.logprobs(ids[:first] + [ids[first]] * len(of_answer) + ids[first + 1 :])
        else:
            first, logprobs = len(ids) - 1, self.logprobs(ids + of_answer[:-1])
        return logprobs[first + np.arange(len(of_answer)), of_answer].sum()

    def logit_diff(self, text, answer, distractor):
        return self.answer_logprob(text, answer) - self.answer_logprob(text, distractor)

    @torch.no_grad()
    def measures(self, table, editing):
        """`logit_diff`, `kl` and `loss` of a causal model. `editing` takes a text, and gives a context manager."""
        diffs, kls, losses = [], [], []
        for row in table.itertuples():
            ids = self.ids(row.text)
            before = self.logprobs(ids)
            with editing(row.text):
                after = self.logprobs(ids)
                diffs.append(float(self.logit_diff(row.text, row.answer, row.distractor)))
            kls += (before.exp() * (before - after)).sum(1).tolist()
            losses += (-after[np.arange(len(ids) - 1), ids[1:]]).tolist()
        return [np.mean(diffs), np.mean(kls), np.mean(losses)]
