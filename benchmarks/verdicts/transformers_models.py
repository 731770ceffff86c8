"""The sequence checks on every causal language model in transformers that builds in a tiny configuration.

Each has random weights, runs in float32 on two rows of 16 ids, and has a window of 6 where it has one. A model that
takes position ids gets them from the mask. The expected verdict comes from comparing two calls in plain torch: the
model lacks a property if they differ by over 100 times float32's rounding.
"""

import contextlib
import functools
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pytest_mlnumerics import check_causal, check_incremental, check_padding

from ..harness.cases import FAIL, PASS, case
from ..harness.tables import count_of, grouped, verdicts

LENGTH, MOST_PARAMETERS = 16, 8_000_000
SIZES = {
    32: "hidden_size n_embd d_model emb_dim embed_dim hidden_dim embedding_size embedding_dim word_embed_proj_dim"
    " attention_hidden_size lru_width",
    64: "intermediate_size n_inner ffn_dim d_ff d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff"
    " intermediate_size_mlp mamba_d_ssm max_position_embeddings n_positions",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " lora_rank mamba_d_head hidden_size_per_layer_input",
    8: "head_dim d_head dim_head d_kv kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim state_size"
    " mamba_d_state mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads"
    " encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads"
    " linear_num_key_heads linear_num_value_heads",
    2: "n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups first_k_dense_replace pad_token_id bos_token_id eos_token_id",
    6: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    96: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
ENDINGS = ("head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size", "n_heads", "lora_rank")
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok")  # even where the default is None
CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")


def shrunk(config, layers):
    """The same kind of configuration, made anew so that what it derives from the sizes follows them."""
    known = config.to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()} | {"num_hidden_layers": layers}
    changes = {}
    for key in (key for key, value in known.items() if type(value) is int or (value is None and key in NEEDED)):
        if endings := [key] if key in sizes else [ending for ending in ENDINGS if key.endswith(f"_{ending}")]:
            changes[key] = sizes[endings[0]]
    changes |= {key: shrunk(part, layers) for key in config.sub_configs if (part := getattr(config, key, None))}
    changes |= {key: value for key, value in (("is_decoder", True), ("initializer_range", 0.2)) if key in known}
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    return type(config)(**changes)


def build(kind, ids):
    """With the fewest layers at which it runs, since a hybrid model needs one of each kind. None if there are none."""
    for layers in (2, 4, 8):
        with contextlib.suppress(Exception):
            config = shrunk(transformers.AutoConfig.for_model(kind), layers)
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
            model(ids)
            return model
    return None


class Calls:
    """A model's three ways of being called, and each property tested by hand."""

    def __init__(self, model):
        self.model, self.takes = model, inspect.signature(model.forward).parameters
        self.cache = next((name for name in CACHES if name in self.takes), None)

    def full(self, ids):
        return self.model(ids).logits

    def step(self, cache, ids):
        result = self.model(ids, use_cache=True, **{self.cache: cache})
        return getattr(result, self.cache), result.logits

    def padded(self, ids, mask):
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if "position_ids" in self.takes else {}
        return self.model(ids, attention_mask=mask.long(), **positions).logits

    def causal_by_hand(self, ids):
        for cut in range(1, LENGTH):
            yield self.full(torch.cat([ids[:, :cut], ids.flip(0)[:, cut:]], 1))[:, :cut], self.full(ids)[:, :cut]

    def incremental_by_hand(self, ids):
        for sizes in ([1] * LENGTH, [10] + [1] * 6, [3, 5, 1, 2, 5]):
            cache, parts = None, []
            for chunk in ids.split(sizes, 1):
                cache, logits = self.step(cache, chunk)
                parts.append(logits)
            yield torch.cat(parts, 1), self.full(ids)

    def padding_by_hand(self, ids, side):
        for length in (1, 9, 15):
            mask = (torch.arange(LENGTH) < length).expand(2, -1)
            mask = mask.flip(1) if side == "left" else mask
            yield self.padded(ids, mask)[:1, mask[0]], self.padded(ids[:1, mask[0]], mask[:1, mask[0]])

    def has_backward(self, ids):
        try:
            self.full(ids).sum().backward()
        except RuntimeError:  # RWKV overwrites a state that its backward pass needs
            return False
        self.model.zero_grad()
        return True

    def properties(self, ids):
        """Each with its check, and the pairs that should agree."""
        grads = None if self.has_backward(ids) else False
        found = {"causal": (lambda: check_causal(self.full, ids, grads=grads), self.causal_by_hand(ids))}
        if self.cache:
            found["incremental"] = lambda: check_incremental(self.step, self.full, ids), self.incremental_by_hand(ids)
        for side in ("right", "left") if "attention_mask" in self.takes else ():
            check = functools.partial(check_padding, self.padded, ids, side=side, grads=grads)
            found[f"padding, {side}"] = check, self.padding_by_hand(ids, side)
        return found


def verdict_by_hand(pairs):
    """None if the model raises when it is called in this way."""
    try:
        with torch.no_grad():
            differences = torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs])
    except Exception:
        return None
    return PASS if differences.max() <= 100 * torch.finfo().eps else FAIL


def declare(kind):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    ids = torch.randint(3, 96, (2, LENGTH))
    model = build(kind, ids)
    if model is None:
        return
    for name, (check, pairs) in Calls(model).properties(ids).items():
        expected = verdict_by_hand(pairs)
        if expected is not None:
            case(name, expected=expected, check=check)


def groups():
    return {(kind,): functools.partial(declare, kind) for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}


def tables(outcomes):
    table = [["property", "holds by hand, and passes", "does not hold by hand, and fails"]]
    for name, own in sorted(grouped(outcomes, lambda outcome: outcome.case[0]).items()):
        table.append([name, count_of(PASS, verdicts(own, PASS)), count_of(FAIL, verdicts(own, FAIL))])
    return {"transformers' models": table}
