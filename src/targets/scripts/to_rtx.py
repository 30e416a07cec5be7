"""Builds an engine with TensorRT-RTX, for every GPU that it supports. It needs: pip install tensorrt-rtx numpy"""

import sys

import tensorrt_rtx as trt
from common import command_line


def main() -> None:
    parser = command_line(__doc__, simulates=False)
    args = parser.parse_args()
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    reader = trt.OnnxParser(network, logger)
    if not reader.parse_from_file(str(args.model)):
        sys.exit(f"error: TensorRT-RTX cannot read '{args.model}'. Its messages are above.")
    config = builder.create_builder_config()
    if args.shape:
        profile = builder.create_optimization_profile()
        for name in dict(args.shape):
            # Given several times, an input may have any shape between the least and the largest.
            shapes = [shape for other, shape in args.shape if other == name]
            sizes = list(zip(*shapes, strict=True))
            profile.set_shape(name, [min(size) for size in sizes], shapes[0], [max(size) for size in sizes])
        config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        sys.exit(f"error: TensorRT-RTX cannot build '{args.model}'. Its messages are above.")
    args.output.write_bytes(engine)
    print(f"Wrote '{args.output}'.")


if __name__ == "__main__":
    main()
