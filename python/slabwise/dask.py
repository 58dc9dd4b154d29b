"""Distributes a directory over the workers of a Dask cluster that share a file system.

Each task is a shard. If a worker dies, its shard resumes on another worker from the run record.
"""

import contextlib
import os
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, get_worker, wait

from . import _native
from ._commands import CasesFailed, _run_command, _RunSummary
from ._keywords import StrPath
from ._model import Model
from ._scores import Scores

__all__ = ["predict", "validate"]

# Using more shards than workers balances the load if their speeds differ.
_SHARDS_PER_WORKER = 4
_PATH_OPTIONS = {"output", "labels", "previous", "colours", "postprocessing"}

# On a worker: the model of the latest call, by that call's token. One shard uses it at a time.
_models: dict[str, Model] = {}
_model_lock = threading.Lock()


@dataclass(frozen=True)
class _RemoteModel:
    """What a worker needs to load the model."""

    # Identifies one call of `predict` or `validate`.
    token: str
    path: str
    options: dict[str, Any]
    # If set, the loaded model must have this fingerprint.
    fingerprint: str | None


def _run_on_worker(
    model: _RemoteModel, command: str, inputs: list[str], options: dict[str, Any]
) -> _RunSummary:
    worker = get_worker()
    resource_options = {"threads": worker.state.nthreads}
    if limit := worker.memory_manager.memory_limit:
        # Dask pauses a worker at four fifths of its limit.
        resource_options["max_memory"] = f"{int(limit * 0.8) >> 20}M"
    with _model_lock:
        if model.token not in _models:
            _models.clear()
            _models[model.token] = Model(model.path, **model.options)
        _models[model.token]._check_fingerprint(model.fingerprint)
        return _run_command(command, inputs, _models[model.token], resource_options | options)


def _run_shard(*arguments: Any) -> None:
    # The failures are in the run record, and the final pass raises them.
    with contextlib.suppress(CasesFailed):
        _run_on_worker(*arguments)


def _distribute(
    client: Client,
    command: str,
    inputs: StrPath | Sequence[StrPath],
    model: Model | StrPath,
    options: dict[str, Any],
) -> _RunSummary:
    # Paths are made absolute, since each worker has a different working directory.
    input_list = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    paths = [os.path.abspath(path) for path in input_list]
    options |= {key: os.path.abspath(options[key]) for key in _PATH_OPTIONS if options.get(key)}
    fingerprint = None
    if os.path.exists(options.get("orientation") or ""):
        options["orientation"] = os.path.abspath(options["orientation"])
    if isinstance(model, Model):
        path, model_options = model._path, model._options
        fingerprint = model._native_model.fingerprint
    else:
        path, model_options = (
            os.path.abspath(model) if os.path.exists(model) else os.fspath(model),
            {},
        )
    model_option_names = set(_native.list_model_options())
    if isinstance(model, Model):
        # The recipe's options stay overrides of each call, so the workers load the same model.
        model_option_names &= set(_native.list_device_options())
    model_options = model_options | {
        key: options.pop(key) for key in model_option_names & options.keys()
    }

    call = _RemoteModel(uuid.uuid4().hex, path, model_options, fingerprint), command, paths
    shard_count = options.pop("shards", None) or _SHARDS_PER_WORKER * max(1, len(client.nthreads()))
    shards = [
        client.submit(_run_shard, *call, options | {"shard": f"{index}/{shard_count}"}, pure=False)
        for index in range(shard_count)
    ]
    wait(shards)
    client.gather(shards)
    # Every case is now in the run record, so this merges the results and retries failed cases.
    final_pass = client.submit(_run_on_worker, *call, options | {"overwrite": False}, pure=False)
    summary: _RunSummary = final_pass.result()
    return summary


def predict(
    client: Client,
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    model: Model | StrPath,
    **options: Any,
) -> list[Path]:
    """Like `slabwise.predict`, into a directory. `shards` sets the number of tasks."""
    return _distribute(client, "predict", inputs, model, {"output": output} | options).label_paths


def validate(
    client: Client,
    inputs: StrPath | Sequence[StrPath],
    labels: StrPath,
    model: Model | StrPath,
    output: StrPath,
    **options: Any,
) -> Scores:
    """Like `slabwise.validate`. The scores of all workers merge through the record in `output`."""
    paths = {"labels": labels, "output": output}
    return _distribute(client, "validate", inputs, model, paths | options).require_scores()
