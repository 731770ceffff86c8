"""Encodes and reads golden files. docs/reference.md describes the format."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._core.dtypes import Array, as_dtype

VERSION = 1
_KEY = "pytest-mlnumerics"


def encode(leaves: dict[str, Any]) -> bytes:
    """`leaves` maps each path to a NumPy array, or to a value that JSON holds."""
    tensors, manifest = {}, {}
    for path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray):
            dtype = as_dtype(leaf.dtype)
            tensors[_tensor_name(path)] = _storable(leaf.astype(dtype.numpy, order="C"))
            manifest[path] = {"dtype": dtype.name, "shape": leaf.shape}
        else:
            manifest[path] = {"value": leaf}
    content = {"version": VERSION, "leaves": manifest, "sha256": _digest(manifest, tensors)}
    return safetensors.numpy.save(tensors, {_KEY: json.dumps(content, sort_keys=True)})


def read(file: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            content = json.loads(opened.metadata()[_KEY])
            if content["version"] <= VERSION:
                tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
                if _digest(content["leaves"], tensors) != content["sha256"]:
                    raise ValueError("its checksum does not match")
                return {path: _decode(entry, tensors, path) for path, entry in content["leaves"].items()}
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"the golden file {file} is damaged, or is not a golden file ({error!r})."
            " Restore it from version control, or delete it and run with --mlnumerics-update"
        ) from error
    raise ValueError(
        f"the golden file {file} has format version {content['version']}, which is newer than {VERSION};"
        " upgrade pytest-mlnumerics"
    )


def _tensor_name(path: str) -> str:
    return f"tree{path}"


def _storable(values: Array) -> Array:
    """Dtypes that not every safetensors release knows are stored as their bytes."""
    native = values.dtype.kind in "biuf" and values.dtype.isbuiltin == 1 and values.itemsize <= 8
    return values if native else values.reshape(-1).view(np.uint8)


def _decode(entry: dict[str, Any], tensors: dict[str, Array], path: str) -> Any:
    if "value" in entry:
        return entry["value"]
    return tensors[_tensor_name(path)].reshape(-1).view(as_dtype(entry["dtype"]).numpy).reshape(entry["shape"])


def _digest(manifest: dict[str, Any], tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()
