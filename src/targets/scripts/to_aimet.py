"""Loads a float model and its encodings in AIMET's simulator, and exports that as a Q/DQ model.

It needs: pip install aimet-onnx
"""

from pathlib import Path

import onnx
from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim
from common import command_line, input_shapes, simulate


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--encodings", type=Path, required=True)
    args = parser.parse_args()
    model = onnx.load(args.model)
    shapes = input_shapes(model.graph, args.shape)
    names = [output.name for output in model.graph.output]
    simulator = QuantizationSimModel(model)
    # Its own defaults, such as symmetric weights, must give way to the file.
    load_encodings_to_sim(simulator, str(args.encodings), strict=False)
    if args.simulate:
        simulate(lambda feed: dict(zip(names, simulator.session.run(None, feed), strict=True)), shapes, *args.simulate)
    onnx.save(simulator.to_onnx_qdq(), args.output)
    print(f"Wrote '{args.output}'.")


if __name__ == "__main__":
    main()
