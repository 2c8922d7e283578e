"""A transformers model, by its name on the Hugging Face Hub or its folder, with inputs to suit it."""

import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.cli import examples
from fp8_inductor.cli.errors import Failure, failing_as
from fp8_inductor.cli.request import Request
from fp8_inductor.inspect.replica import Call
from fp8_inductor.weights.hub.loading import from_pretrained, without_weights
from fp8_inductor.weights.hub.schemes import is_quantized

_INSTALL, _OWN = "pip install transformers", "Use FILE.py:FACTORY."
_OWN_ATTENTION = (None, "eager", "sdpa", "flex_attention")


def _transformers(name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise Failure(f"{name} is not FILE.py:FACTORY or MODULE:FACTORY, so it needs transformers: {_INSTALL}")
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _model_class(transformers: Any, config: Any) -> Any:
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING)
    found = next(filter(None, [*named, *(each[type(config)] for each in mappings if type(config) in each)]), None)
    if found is None:
        raise Failure(f"transformers has no model class for a {config.model_type!r} config. {_OWN}")
    return found


def read_text(path: Path | None) -> str:
    if path is None:
        topics = importlib.import_module("pydoc_data.topics").topics  # English that every Python has
        return " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise Failure(f"{path} is not UTF-8 text: see byte {error.start}. Save it as UTF-8.") from error


def _real_tokens(transformers: Any, request: Request, count: int, notes: list[str]) -> Tensor | None:
    text = read_text(request.text)
    if not text.strip():
        raise Failure(f"{request.text} holds no text.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(request.model, trust_remote_code=False)
        tokens = tokenizer(text[: 32 * count], add_special_tokens=False)["input_ids"]
    except (OSError, ValueError, TypeError):
        tokens = []
    if not tokens:  # With no files to read, transformers may also make a tokenizer that knows no words.
        if request.text:
            raise Failure(f"{request.model} has no tokenizer, so --text cannot be used.")
        notes.append("The model has no tokenizer, so the input is random tokens.")
        return None
    if len(tokens) < count:
        notes.append(f"The text has {len(tokens)} tokens, and was repeated to fill {count}.")
    return torch.tensor((tokens * -(-count // len(tokens)))[:count])


def _pixels(config: Any, batch: int, dtype: torch.dtype, real: bool, notes: list[str]) -> dict[str, Tensor]:
    size = getattr(config, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    notes += ["The input is random pixels."] if real else []
    return {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), height, width, dtype=dtype)}


def _inputs(
    transformers: Any, model: Any, request: Request, sizes: tuple[int, int], real: bool, notes: list[str]
) -> Any:
    (batch, seq), config = sizes, model.config
    accepted = inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        return _pixels(config, batch, model.dtype, real, notes)
    if model.main_input_name != "input_ids":
        raise Failure(f"{request.model} takes {model.main_input_name}, which this command cannot make up. {_OWN}")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    longest = longest if longest > 0 else seq  # XLNet says -1 for no limit
    if request.seq and seq > longest:
        raise Failure(f"--seq {seq} is more than the {longest} positions that {request.model} has.")
    shape = (batch, min(seq, longest))
    tokens = _real_tokens(transformers, request, shape[0] * shape[1], notes) if real else None
    tokens = torch.randint(config.get_text_config().vocab_size, shape) if tokens is None else tokens.view(shape)
    inputs: dict[str, Any] = {"input_ids": tokens}
    inputs |= {"decoder_input_ids": tokens.clone()} if config.is_encoder_decoder else {}
    inputs |= {"use_cache": False} if "use_cache" in accepted else {}
    if (vision := getattr(config, "vision_config", None)) and model.can_generate():
        notes.append(f"The input is text alone, so the vision tower is not covered. To give it images: {_OWN}")
    elif vision and "pixel_values" in accepted:  # two encoders, as in CLIP
        inputs |= _pixels(vision, batch, model.dtype, real, notes)
    predicts_tokens = model.get_output_embeddings() is not None and "labels" in accepted
    return inputs | ({"labels": tokens.clone()} if request.train and predicts_tokens else {})


def load(request: Request, sizes: tuple[int, int], dtype: torch.dtype, real: bool, notes: list[str]) -> Call:
    """Without `real`, only the config is fetched. No code from the Hub is ever run."""
    transformers = _transformers(request.model)
    if request.model == examples.LLAMA:
        if real:
            raise Failure(f"{examples.LLAMA} has sizes and no weights. Try example-transformer.")
        config = transformers.LlamaConfig(**examples.LLAMA3_8B)
    else:
        with failing_as(f"{request.model} is not FILE.py:FACTORY, nor a transformers model that can be read"):
            config = transformers.AutoConfig.from_pretrained(request.model, trust_remote_code=False)
    kind = _model_class(transformers, config)
    if (attention := config._attn_implementation) not in _OWN_ATTENTION:
        # Any other name is another package's kernel, or one that transformers would fetch from the Hub.
        notes.append(f"The config asks for {attention!r} as its attention. Torch's own stands in for it.")
    config._attn_implementation = attention if attention in _OWN_ATTENTION else None  # in its sub-configs too
    with failing_as(f"Cannot load {request.model}"):
        if is_quantized(config):
            arguments = {"model_class": kind, "config": config, "dtype": dtype}
            model = (from_pretrained if real else without_weights)(request.model, **arguments)
        elif real:
            model = kind.from_pretrained(request.model, config=config, dtype=dtype)
        else:
            with torch.device("meta"):
                model = kind._from_config(config, dtype=dtype)
            for weight in model.parameters():  # `torch.FloatTensor`, as in XLNet, heeds neither device nor dtype.
                weight.data = weight.data if weight.is_meta else weight.data.to(dtype)
    return Call(model.train(request.train), (), _inputs(transformers, model, request, sizes, real, notes))
