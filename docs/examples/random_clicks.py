"""An engine that clicks at random. SFT on its episodes teaches a small model only the form of a command."""

import random
from pathlib import Path

import tokenizers

import hs_jax


class RandomClicks:
    def __init__(self, model_folder: Path) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))

    async def generate(self, request: hs_jax.SampleRequest) -> hs_jax.Sample:
        draw, prompt = random.Random(request.seed), self.tokenizer.decode(request.prompt)
        by_number = "number of an element" in prompt
        target = draw.randint(1, 9) if by_number else f"{draw.randrange(160)}, {draw.randrange(210)}"
        space = " " * prompt.endswith(":")
        ids = (*self.tokenizer.encode(f"{space}click({target})").ids, max(request.stop_ids))
        return hs_jax.Sample(ids, (0.0,) * len(ids), weight_version=0)

    def publish(self, weights: object, version: int) -> None:
        pass

    def close(self) -> None:
        pass
