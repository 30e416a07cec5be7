"""sentence-transformers with Octile. It needs: pip install 'sentence-transformers[onnx]'"""

import json

import octile
import octile.ort
from recipes import sentences, timing_models
from sentence_transformers import SentenceTransformer

texts = sentences()
to_calibrate, to_compare = texts[:128], texts[128:384]

# Once: quantize the model on what the library really feeds it.
original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx", device="cpu")
original.save("minilm")
with octile.ort.record("samples") as folders:
    original.encode(to_calibrate, batch_size=1)
(samples,) = folders.values()
octile.quantize("minilm/onnx/model.onnx", samples, "minilm/onnx/int8.onnx", device="cpu", quiet=True)

# In the program: these two lines.
octile.ort.enable("cpu")
quick = SentenceTransformer("minilm", backend="onnx", device="cpu", model_kwargs={"file_name": "onnx/int8.onnx"})

results = []
for model in (original, quick):
    model.encode(to_calibrate)
    with timing_models() as seconds:
        results.append((model.encode(to_compare, normalize_embeddings=True), sum(seconds.values())))
(before, slow), (after, fast) = results
print(json.dumps({"mean_cosine": float((before * after).sum(1).mean()), "float_s": slow, "octile_s": fast}))
