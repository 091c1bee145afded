"""Classifies images with a model that paceline-worker has trained, in plain PyTorch.

    python examples/predict.py runs/r50 cat.jpg dog.png

It reads model.json and model.safetensors, and needs only torch, safetensors and Pillow.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps, ImageStat
from safetensors.torch import load_file
from torch.nn import functional

ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "tanh": torch.tanh}


def open_image(path: Path) -> Image.Image:
    """As the trainer decodes it: upright, in 8 bits, and without alpha."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    image = image.convert("RGBA")
    *colours, alpha = ImageStat.Stat(image).extrema
    ink = 0 if colours[0][0] < 128 else 255
    if all(abs(end - ink) <= 4 for ends in colours for end in ends) and alpha[1] - alpha[0] > 4:
        # The picture lies in alpha alone, as a black or white drawing on a clear canvas does.
        strokes = image.getchannel("A")
        image = strokes if ink else ImageOps.invert(strokes)
    return image.convert("RGB")


class Classifier:
    """Any built-in network, for evaluation."""

    def __init__(self, run: Path) -> None:
        self.description = json.loads((run / "model.json").read_text())
        if self.description.get("format") != 1 or "layers" not in self.description:
            raise ValueError(f"{run / 'model.json'} is not paceline-worker's, in format 1")
        self.weights = load_file(run / "model.safetensors")

    def load_image(self, path: Path) -> torch.Tensor:
        """As validation does. The result is [channels, height, width], from 0 to 255."""
        channels, height, width = (
            self.description["input"][name] for name in ("channels", "height", "width")
        )
        image = open_image(path).convert("L" if channels == 1 else "RGB")
        size = image.size
        if side := self.description["preprocessing"]["resize_shorter_side"]:
            size = (image.width * side // min(size), image.height * side // min(size))
        if size[0] < width or size[1] < height:
            size = (
                max(width, image.width * height // image.height),
                max(height, image.height * width // image.width),
            )
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        image = image.resize(size, Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + width, top + height))
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        return pixels.view(height, width, channels).permute(2, 0, 1)

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        """`images` is a batch of what `load_image` gives."""
        outputs: dict[str, torch.Tensor] = {}
        for layer in self.description["layers"]:
            inputs = [outputs[name] for name in layer["inputs"]] or [images.float()]
            activation = ACTIVATIONS[layer.get("activation", "none")]
            outputs[layer["name"]] = last = activation(self._apply(layer, *inputs))
        return last.flatten(1)

    def class_name(self, output: int) -> str:
        names = self.description.get("class_names") or []
        return str(names[output]) if output < len(names) else f"class {output}"

    def _apply(self, layer: dict[str, Any], x: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
        own = {role: self.weights[name] for role, name in layer.get("parameters", {}).items()}
        match layer["type"]:
            case "normalize":
                mean, deviation = (
                    torch.tensor(self.description["preprocessing"][name]).view(-1, 1, 1)
                    for name in ("mean", "std")
                )
                return (x - mean) / deviation
            case "convolution":
                return functional.conv2d(
                    x, own["weight"], own.get("bias"), layer["stride"], layer["padding"]
                )
            case "dense":
                flat = functional.linear(x.flatten(1), own["weight"], own.get("bias"))
                return flat[:, :, None, None]
            case "batch_norm":
                scale = None if layer["fixed_scale"] else own["weight"]
                statistics = own["running_mean"], own["running_variance"]
                x = functional.batch_norm(x, *statistics, scale, own["bias"], eps=layer["epsilon"])
                return sum(more, x)
            case "add":
                return sum(more, x)
            case "max_pool":
                return functional.max_pool2d(x, layer["size"], layer["stride"], layer["padding"])
            case "adaptive_average_pool":
                return functional.adaptive_avg_pool2d(x, layer["output"][1:])
            case "local_response_norm":
                return functional.local_response_norm(
                    x, layer["size"], layer["alpha"], layer["beta"], layer["k"]
                )
            case "dropout" | "softmax_loss":
                return x
        raise ValueError(f"layer '{layer['name']}' has the unknown type '{layer['type']}'")


def main() -> None:
    parser = argparse.ArgumentParser(description="Classifies images with a Paceline model.")
    parser.add_argument("run", type=Path, help="the run directory")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--top", type=int, default=3, help="how many classes to list")
    options = parser.parse_args()
    try:
        classifier = Classifier(options.run)
        for path in options.images:
            chances = classifier.logits(classifier.load_image(path)[None])[0].softmax(0)
            best = chances.argsort(descending=True)[: options.top].tolist()
            listed = (f"{classifier.class_name(each)} {chances[each]:.1%}" for each in best)
            print(f"{path}: {', '.join(listed)}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
