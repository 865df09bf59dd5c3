"""Causal language models from `transformers`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from sg.errors import UsageError, unknown


def hugging_face(
    input_shape: tuple[int, ...],
    num_outputs: int,
    name: str | None = None,
    config: dict[str, Any] | None = None,
    pretrained: bool = True,
    tokenizer: Any = None,
) -> nn.Module:
    """`name` is on the Hugging Face Hub, or a folder, and `config` changes its settings.

    Without a name, `config` needs a `model_type`. A model with new weights takes the data's vocabulary.
    """
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError as error:
        raise UsageError("model=hf needs transformers: pip install 'transformers>=5'.") from error
    changes = dict(config or {})
    model_type = changes.pop("model_type", None)
    if (name is None) == (model_type is None):
        raise UsageError("model=hf needs either model.name or model.config.model_type, such as llama.")
    if len(input_shape) != 1:
        raise UsageError(f"model=hf reads rows of token ids, not samples of {input_shape}. Use data=tokens.")
    source = name and str(Path(name).expanduser())
    loads_weights = bool(source and pretrained)
    try:
        base = (
            AutoConfig.from_pretrained(source, trust_remote_code=False)
            if source
            else AutoConfig.for_model(model_type)
        )
        for key in (key for key in changes if not hasattr(base, key)):
            raise unknown("key", f"model.config.{key}", [f"model.config.{each}" for each in base.to_dict()])
        if not loads_weights:
            special = ("bos_token_id", "eos_token_id", "pad_token_id")
            changes = {
                "vocab_size": num_outputs,
                **{key: getattr(tokenizer, key, None) for key in special},
                **changes,
            }
        # Made anew, since a config derives some settings from others, such as a head's size from the width.
        stored = type(base).get_config_dict(source)[0] if source else {}
        settings = type(base).from_dict({**stored, **changes})
        _require_fit(settings.get_text_config(), input_shape[0], num_outputs)
        if loads_weights:
            model = AutoModelForCausalLM.from_pretrained(
                source, config=settings, dtype=torch.float32, trust_remote_code=False
            )
        else:
            model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, trust_remote_code=False)
    except OSError as error:
        raise UsageError(
            f"model.name={name} must be a name on the Hugging Face Hub, or a folder that save_pretrained "
            f"wrote: {error}"
        ) from error
    model.config.use_cache = False  # training has no use for it, and it would cross every cut
    return model


def _require_fit(settings: Any, context: int, vocab_size: int) -> None:
    if settings.vocab_size != vocab_size:
        raise UsageError(
            f"The model has {settings.vocab_size:,} tokens and the data {vocab_size:,}. Use the model's own "
            f"data.tokenizer and, if the model has spare tokens, data.vocab_size={settings.vocab_size}."
        )
    if context > (longest := getattr(settings, "max_position_embeddings", None) or context):
        raise UsageError(f"data.context={context} is longer than the model's {longest} positions.")
