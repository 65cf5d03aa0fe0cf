"""Tiny random models that see, pictures to show them, and transformers' own view of both."""

import io
import json
import types

import numpy as np
import PIL.Image

from hs_jax.core.trajectory.images import Image
from tests.support.models import write_model, write_qwen3_5

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture(width=40, height=30, seed=0, kind="PNG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return Image.of(file.getvalue())


def with_one_pixel_changed(image):
    changed = opened(image)
    changed.putpixel((3, 3), tuple(255 - value for value in changed.getpixel((3, 3))))
    return Image.of(changed)


def opened(image):
    return PIL.Image.open(io.BytesIO(image.read()))


def _add_tokens(folder, tokens, **ids_by_key):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in ids_by_key.items()}
    (folder / "config.json").write_text(json.dumps(config))


def write_seeing_qwen(folder, kind="qwen3_5"):
    """A token is 8 by 8 pixels."""
    import transformers

    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
    tower = {"depth": 2, "patch_size": 4, "num_position_embeddings": 25, "initializer_range": 0.1}
    write_qwen3_5(folder, kind, rope_parameters=rope, head_dim=32, tower=tower)
    _add_tokens(folder, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"], image_token_id="<|image_pad|>")
    size = {"shortest_edge": 256, "longest_edge": 6400}
    transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    return folder


def write_idefics(folder):
    """Tiles of 16 pixels and 4 tokens, up to two of them across."""
    import transformers

    tower = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
    write_model(folder, "idefics3", vision=tower, tie_word_embeddings=False, pad_token_id=0)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
    _add_tokens(folder, [*marks, *places], image_token_id="<image>")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    transformers.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    return folder


class Reference:
    """Nothing of ours takes part. Qwen's whole processor would need torchvision, for videos."""

    def __init__(self, folder, **size):
        import torch
        import transformers

        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.is_qwen = self.model.config.model_type != "idefics3"
        kind = transformers.Qwen2VLImageProcessorPil if self.is_qwen else transformers.Idefics3ImageProcessorPil
        self.images = kind.from_pretrained(folder, **({"size": size} if size else {}))

    def ids(self, messages, images):
        import transformers

        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=True
        )
        if not self.is_qwen:
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, self.model.model.image_seq_len)
            return list(processor([list(map(opened, images))], text, add_special_tokens=False)["input_ids"][0])
        first, *rest = text.split("<|image_pad|>")
        counts = self.images(list(map(opened, images)), return_tensors="np")["image_grid_thw"].prod(axis=1) // 4
        text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        return self.tokenizer.encode(text, add_special_tokens=False)

    def logits(self, ids, images):
        import torch

        ids, shown = torch.tensor([list(ids)]), list(map(opened, images))
        inputs = dict(self.images(shown if self.is_qwen else [shown], return_tensors="pt")) if shown else {}
        if self.is_qwen:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        return self.model(ids, **inputs, use_cache=False).logits[0]

    @property
    def language_model(self):
        """As `torch_gradients` takes a model."""
        start = "model.language_model." if self.is_qwen else "model.text_model."
        named = [
            (name, weight) for name, weight in self.model.named_parameters() if name.startswith((start, "lm_head"))
        ]
        return types.SimpleNamespace(named_parameters=lambda: [(n.replace(start, "model."), w) for n, w in named])
