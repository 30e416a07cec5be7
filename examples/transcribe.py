"""Transcribes a WAV file with Whisper. It needs: pip install 'optimum-onnx[onnxruntime]'

The first run downloads, exports and quantizes the model, in the current folder.
"""

import argparse
import wave
from pathlib import Path

import numpy as np
import octile
import transformers
from numpy.typing import NDArray
from optimum.exporters.onnx import main_export

MODEL = "openai/whisper-tiny"
EXPORT = Path("whisper")
QUANTIZED = EXPORT / "w8.onnx"
RATE = 16_000
WINDOW = 30 * RATE  # Whisper hears this much at a time.


def read_sound(path: Path) -> NDArray[np.float32]:
    try:
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getsampwidth()) != (RATE, 2) or file.getnframes() == 0:
                raise wave.Error("it needs 16-bit sound at 16 kHz")
            frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"Cannot read '{path}' as a WAV file: {error}.") from error
    return (frames.mean(axis=1) / 2**15).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="a 16-bit WAV file at 16 kHz")
    sound = read_sound(parser.parse_args().recording)

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    pieces = [sound[start : start + WINDOW] for start in range(0, len(sound), WINDOW)]
    features = processor.feature_extractor(pieces, sampling_rate=RATE, return_tensors="np")["input_features"]
    if not QUANTIZED.exists():
        main_export(MODEL, EXPORT, task="automatic-speech-recognition-with-past", do_validation=False)
        octile.quantize(EXPORT, features, QUANTIZED, bits="w8")  # The result is checked on this recording.

    generator = octile.Generator(QUANTIZED)
    for piece in features:
        print(processor.decode(generator.generate(piece), skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
