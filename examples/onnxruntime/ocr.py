"""RapidOCR and its bundled models with Octile. It needs: pip install rapidocr"""

import json
import random
from pathlib import Path

import octile
import octile.ort
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR
from recipes import sentences, timing_models

LINES = 10


def page(lines: list[str], rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (736, 736), tuple(rng.randint(200, 255) for _ in range(3)))
    for row, line in enumerate(lines):
        words = " ".join(line.split()[: rng.randint(2, 6)])
        ink, font = tuple(rng.randint(0, 90) for _ in range(3)), ImageFont.load_default(rng.randint(20, 30))
        ImageDraw.Draw(image).text((rng.randint(10, 80), 30 + 68 * row), words, ink, font)
    return image


texts, rng = sentences(), random.Random(0)
pages = [page(rng.sample(texts[:200] if number < 8 else texts[200:], LINES), rng) for number in range(28)]
to_calibrate, to_compare = pages[:8], pages[8:]

# Once: quantize each model on what the library really feeds it.
original = RapidOCR(params={"Global.log_level": "error"})
with octile.ort.record("samples") as folders:
    for image in to_calibrate:
        original(image)
paths = {}
for file, samples in folders.items():
    part = next(name for name in ("Det", "Cls", "Rec") if name.lower() in Path(file).name)
    paths[f"{part}.model_path"] = f"{part}.onnx"
    octile.quantize(file, samples, f"{part}.onnx", device="cpu", quiet=True)

# In the program: these two lines.
octile.ort.enable("cpu")
quick = RapidOCR(params={"Global.log_level": "error", **paths})

results = []
for reader in (original, quick):
    reader(to_calibrate[0])
    with timing_models() as seconds:
        results.append(([reader(image).txts or () for image in to_compare], sum(seconds.values())))
(before, slow), (after, fast) = results
same = sum(line in new for old, new in zip(before, after, strict=True) for line in old) / sum(map(len, before))
print(json.dumps({"same_lines": same, "float_s": slow, "octile_s": fast}))
