"""The user's PyTorch side: the model and data that FILE.py:NAME gives, and weights from a file."""

import contextlib
import importlib.util
import inspect
import pickle
import sys
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.utils._pytree import tree_map_only

import sentei
from sentei.cli.files import check_file, check_size
from sentei.errors import SenteiError
from sentei.shrinking.batches import BatchReader
from sentei.shrinking.data import Source

_FORMS = "a model, (model, train, val), (model, train, val, test), or a dict of sentei.shrink's arguments"


def split_spec(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if file.endswith(".py") and name.isidentifier():
        return Path(file), name
    if spec.lower().endswith((".onnx", ".sentei", ".pt", ".pth", ".safetensors")):
        raise SenteiError(f"cutting channels needs the model's PyTorch code, not {spec} alone: give FILE.py:NAME")
    raise SenteiError(f"give a Python file and a function or class in it, as in task.py:build, not {spec!r}")


@contextlib.contextmanager
def users_code(file: Path) -> Iterator[None]:
    """While the user's code may run, it prints to stderr, and an error that passes through it is theirs."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SenteiError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file.absolute()]
        if not frames and not isinstance(error, SyntaxError):
            raise
        where = f"{file}, line {frames[-1].lineno}" if frames else file
        raise SenteiError(f"{where}: {type(error).__name__}: {error} (sentei --traceback shows more)") from error


def load_task(file: Path, name: str, weights: Path | None, need_trained: bool = True) -> dict[str, Any]:
    """Arguments for `shrink`: the model, and whatever else the user's function gives."""
    found = getattr(_import(file), name, None)
    if found is None:
        raise SenteiError(f"{file} defines no {name!r}")
    if need_trained and isinstance(found, type) and weights is None:
        raise SenteiError(f"{name}() is a new, untrained model: give its weights with --weights")
    if callable(found) and not isinstance(found, nn.Module):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise SenteiError(f"cannot call {name}(): {error}. Name a function that takes no arguments") from None
        found = found()
    if isinstance(found, nn.Module):
        found = {"model": found}
    elif isinstance(found, tuple | list) and len(found) in (3, 4):
        found = dict(zip(("model", "train", "val", "test"), found, strict=False))
    if not isinstance(found, Mapping) or not isinstance(found.get("model"), nn.Module):
        raise SenteiError(f"{file}:{name} must give {_FORMS}")
    for key in found.keys() - inspect.signature(sentei.shrink).parameters.keys():
        raise SenteiError(f"{file}:{name} gives {key!r}, which is not an argument of sentei.shrink")
    if weights:
        load_weights(found["model"], weights)
    return dict(found)


def _import(file: Path) -> Any:
    """As Python runs a script, with its folder on the path, but not as `__main__`."""
    if not file.is_file():
        raise SenteiError(f"there is no file {file}")
    name = file.stem if file.stem not in sys.modules else f"_users_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file.absolute())
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.absolute().parent))
    spec.loader.exec_module(module)
    return module


def load_weights(model: nn.Module, path: Path) -> None:
    if path.suffix.lower() == ".sentei":
        sentei.load(path, model)
        return
    state = _read_state(path)
    for key in ("state_dict", "model_state_dict", "model"):  # a checkpoint holds more than the weights
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise SenteiError(f"{path} holds a {type(state).__name__}, not a state dict")
    own = model.state_dict().keys()
    for prefix in ("_orig_mod.", "module.", "_orig_mod.", "model."):  # what wrappers add
        if all(key.startswith(prefix) for key in state) and not all(key.startswith(prefix) for key in own):
            consume_prefix_in_state_dict_if_present(state, prefix)
    try:
        missing, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise SenteiError(f"{path} does not fit the model: {[*str(error).splitlines(), ''][1]}") from error
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for key, tensor in tensors.items() if key in state}  # safetensors keeps tied weights once
    missing = [key for key in missing if id(tensors.get(key)) not in loaded]
    if missing or extra:
        faults = [f"it lacks {missing[:3]}"] * bool(missing) + [f"the model has no {extra[:3]}"] * bool(extra)
        raise SenteiError(f"{path} does not fit the model: {', and '.join(faults)}")


def _read_state(path: Path) -> Any:
    check_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(entry.file_size for entry in archive.infolist()))
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SenteiError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        cause = "is not plain weights, and sentei runs no pickled code"
        raise SenteiError(f"{path} {cause}: save it with torch.save(model.state_dict(), path)") from error
    except Exception as error:  # damaged bytes can raise nearly anything
        raise SenteiError(f"{path} is damaged, or is not a file of weights ({type(error).__name__})") from error


def takes_tokens(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())


def one_sample(model: nn.Module, data: Any) -> tuple[Any, ...]:
    """The model's arguments for a batch of one, from data in any form that `shrink` takes."""
    reader = BatchReader(model)
    batch = next(Source(data, "the data", reader).once(1))

    def first(tensor: Tensor) -> Tensor:  # a loader has batched already
        axes = [axis for axis, size in enumerate(tensor.shape) if size == batch.samples]
        return tensor.narrow(axes[0], 0, 1) if axes else tensor

    return tuple(tree_map_only(Tensor, first, reader.in_order(batch)))
