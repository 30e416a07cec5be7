"""Compiles a Q/DQ model for Qualcomm's HTP. It needs: pip install onnxruntime-qnn onnx"""

import onnx
import onnxruntime
import onnxruntime_qnn
from common import command_line, input_shapes, simulate

PROVIDER = "QNNExecutionProvider"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--soc-model", required=True, help="the chip's number in QNN: 57 is the Snapdragon 8 Gen 3")
    args = parser.parse_args()
    model = onnx.load(args.model)
    shapes = input_shapes(model.graph, args.shape)
    for value in model.graph.input:
        for size, length in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            size.dim_value = length

    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    settings["soc_model"] = args.soc_model
    options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == PROVIDER], settings)
    args.output.unlink(missing_ok=True)  # ONNX Runtime would not replace it.
    for key, text in {"enable": "1", "embed_mode": "1", "file_path": str(args.output)}.items():
        options.add_session_config_entry(f"ep.context_{key}", text)
    # What the HTP declines runs on this CPU, and an x86 one without VNNI would saturate where the phone's does not.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)

    left = [node.op_type for node in onnx.load(args.output).graph.node if node.op_type != "EPContext"]
    print(f"Wrote '{args.output}'.", f"The CPU runs: {', '.join(left)}." if left else "The HTP runs every node.")
    if args.simulate:
        names = [output.name for output in session.get_outputs()]
        simulate(lambda feed: dict(zip(names, session.run(None, feed), strict=True)), shapes, *args.simulate)


if __name__ == "__main__":
    main()
