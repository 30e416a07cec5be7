"""Octile's engine inside your own ONNX Runtime, as an execution provider."""

import contextlib
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from octile._errors import InputError, MachineError
from octile._program import find_program

__all__ = [
    "InferenceSession",
    "NodeVerdict",
    "disable",
    "enable",
    "explain",
    "get_ep_name",
    "get_library_path",
    "record",
]

_ModelSource = str | os.PathLike[str] | bytes
_OLDEST_RUNTIME = (1, 24)
_HOST_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_DEVICE_KEY = "octile.device"
_lock = threading.Lock()
_stock_init: Callable[..., None] | None = None  # While `enable` has replaced it.


class NodeVerdict(TypedDict):
    name: str
    op: str
    taken: bool
    reason: str


def get_library_path() -> str:
    """The file for `onnxruntime.register_execution_provider_library`."""
    library = Path(find_program()).resolve().parents[1] / "lib/liboctile_ort.so"
    if not library.is_file():
        raise InputError(f"Cannot find the provider '{library}'. Install Octile again.")
    return str(library)


def get_ep_name(device: str = "cpu") -> str:
    """The `ep_name` of that device among `onnxruntime.get_ep_devices()`."""
    kind, colon, number = device.partition(":")
    if device != "cpu" and (kind != "cuda" or (colon and not number.isdecimal())):
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda, cuda:N or auto.")
    return "OctileExecutionProvider" if device == "cpu" else "OctileCUDAExecutionProvider"


def _runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError("Cannot import onnxruntime. Install it with 'pip install onnxruntime'.") from error
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST_RUNTIME:
        raise InputError(f"Octile's provider needs onnxruntime 1.24 or later, not {onnxruntime.__version__}.")
    return onnxruntime


def _find_device(device: str) -> Any:
    """Registers the library, unless that has been done."""
    runtime = _runtime()
    with _lock:
        if all(found.ep_name != get_ep_name() for found in runtime.get_ep_devices()):
            runtime.register_execution_provider_library(get_ep_name(), get_library_path())
    names = {get_ep_name("cpu"), get_ep_name("cuda")}
    devices = {found.ep_metadata["device"]: found for found in runtime.get_ep_devices() if found.ep_name in names}
    if device == "auto":
        return devices.get("cuda:0", devices["cpu"])
    get_ep_name(device)
    if found := devices.get("cuda:0" if device == "cuda" else device):
        return found
    raise MachineError(f"There is no '{device}' here, only {', '.join(devices)}. Check with nvidia-smi.")


def _entry(sess_options: Any, key: str) -> str | None:
    try:
        return sess_options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _add_provider(sess_options: Any, device: str, options: Mapping[str, object]) -> None:
    """A provider cannot be taken out of a SessionOptions, so one that is used again only gets the new settings."""
    found = _find_device(device)
    name, earlier = found.ep_metadata["device"], _entry(sess_options, _DEVICE_KEY)
    if earlier is None:
        sess_options.add_provider_for_devices([found], {})
        sess_options.add_session_config_entry(_DEVICE_KEY, name)
    elif earlier != name:
        raise InputError(f"These sess_options have been used for '{earlier}'. Make new ones for '{name}'.")
    for option, value in {"threads": sess_options.intra_op_num_threads, "report": "", **options}.items():
        key = f"ep.{found.ep_name.lower()}.{option}"
        if (_entry(sess_options, key) or "") != str(value):
            sess_options.add_session_config_entry(key, str(value))


def _open(
    session: Any, model: _ModelSource, sess_options: Any, device: str, options: Mapping[str, object], **others: Any
) -> None:
    runtime = _runtime()
    sess_options = sess_options or runtime.SessionOptions()
    _add_provider(sess_options, device, options)
    # It would round the weights of a layer that the file has left in float.
    others["disabled_optimizers"] = [*(others.get("disabled_optimizers") or ()), "WeightBiasQuantization"]
    # After a failure it would go on without a word, and without Octile.
    others.setdefault("enable_fallback", False)
    (_stock_init or runtime.InferenceSession.__init__)(session, model, sess_options, **others)


def InferenceSession(  # noqa: N802 (it stands in for ONNX Runtime's class)
    model: _ModelSource, sess_options: Any = None, device: str = "auto", **options: object
) -> Any:
    """A real `onnxruntime.InferenceSession`, in which Octile runs what it runs faster."""
    session = _runtime().InferenceSession.__new__(_runtime().InferenceSession)
    _open(session, model, sess_options, device, options)
    return session


def explain(
    model: _ModelSource, sess_options: Any = None, device: str = "auto", **options: object
) -> list[NodeVerdict]:
    """Which nodes such a session gives to Octile, and why not the others."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        InferenceSession(model, sess_options, device, **options, report=report)
        return json.loads(report.read_bytes())


def enable(device: str = "auto", **options: object) -> None:
    """Gives Octile to each session that any code makes from now on, unless that asks for another accelerator."""
    global _stock_init
    _find_device(device)
    session_class = _runtime().InferenceSession
    stock = _stock_init = _stock_init or session_class.__init__

    def init(
        session: Any,
        path_or_bytes: _ModelSource,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **others: Any,
    ) -> None:
        names = {provider if isinstance(provider, str) else provider[0] for provider in providers or ()}
        # A graph that a provider has taken cannot be saved.
        is_saved = sess_options and sess_options.optimized_model_filepath
        has_other = sess_options and sess_options.has_providers() and not _entry(sess_options, _DEVICE_KEY)
        if is_saved or has_other or names - _HOST_PROVIDERS:
            stock(session, path_or_bytes, sess_options, providers, provider_options, **others)
        else:
            _open(session, path_or_bytes, sess_options, device, options, **others)

    session_class.__init__ = init


def disable() -> None:
    """Undoes `enable` for the sessions that are made from now on."""
    global _stock_init
    if _stock_init:
        _runtime().InferenceSession.__init__, _stock_init = _stock_init, None


@contextlib.contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[dict[str, Path]]:
    """Saves what any code feeds to its sessions' `run`, as samples for `quantize`.

    Gives a dict that comes to hold, by each model's file, the folder of its samples.
    """
    session_class = _runtime().InferenceSession
    stock_run, own_run = session_class.run, vars(session_class).get("run")
    folders: dict[str, Path] = {}
    numbers = itertools.count()

    def run(session: Any, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        model = session._model_path or f"model-{id(session):x}"
        with _lock:
            if model not in folders:
                Path(folder).mkdir(parents=True, exist_ok=True)
                folders[model] = Path(tempfile.mkdtemp(prefix=f"{Path(model).stem}-", dir=folder))
        np.savez(folders[model] / f"{next(numbers):06}.npz", allow_pickle=False, **input_feed)
        return stock_run(session, output_names, input_feed, run_options)

    session_class.run = run
    try:
        yield folders
    finally:
        if own_run:
            session_class.run = own_run
        else:
            del session_class.run
