"""A network's epochs on Ray Train, where each worker holds whole queries."""

import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import ray
import ray.train
from ray import cloudpickle
from ray.exceptions import RayActorError
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.exceptions import (
    InsufficientClusterResourcesError,
    WorkerGroupStartupTimeoutError,
)
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rerank_server.core.errors import RerankError
from rerank_trainer.distributed.collective import Collective
from rerank_trainer.distributed.mailbox import Mailbox
from rerank_trainer.distributed.workers import N_RETRIES, Workers, failure, plain_errors
from rerank_trainer.neural.course import Course, Progress, run_epochs
from rerank_trainer.neural.loop import DivergedError
from rerank_trainer.neural.share import Share

_POLL_SECONDS = 0.2


class _Trainer(DataParallelTrainer):
    """Has no backend, since the workers join a `Collective` of their own."""

    def _create_default_callbacks(self) -> list[Any]:
        # This one asks the dashboard whether the run is alive, and without one delays the end by 12 seconds.
        # Ray frees the run's places when the command ends in any case.
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]


def epochs_on(workers: Workers, course: Course, progress: Progress) -> Generator[Progress, None, None]:
    """Work like `run_epochs`, but pass over the epochs that end between two looks."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    kind: Any = ray.remote(Mailbox)
    mailbox = kind.options(num_cpus=0, scheduling_strategy=here).remote(pickle.dumps((progress, None)))
    settings = {
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(workers.timeout_s / 2),  # it is tried twice
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process less, and every epoch is kept anyway
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(_POLL_SECONDS),
    }
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            patch.dict(os.environ, settings),
            plain_errors(),
        ):
            run, number, is_over = _in_background(_trainer(workers, course, mailbox, folder)), 0, False
            while not is_over:
                is_over = bool(wait([run], _POLL_SECONDS).done)
                if newest := ray.get(mailbox.newer_than.remote(number)):
                    number, (progress, refusal) = newest[0], pickle.loads(newest[1])
                    yield progress
                    if refusal:
                        raise refusal
            cause = getattr(error := run.exception(), "controller_failure", None)
            if isinstance(cause, WorkerGroupStartupTimeoutError | InsufficientClusterResourcesError):
                raise workers.no_room()
            if error:
                raise failure(next(iter(getattr(error, "worker_failures", {}).values()), error))
    finally:
        ray.kill(mailbox)  # which tells any worker that is left to stop


def _trainer(workers: Workers, course: Course, mailbox: Any, folder: str) -> DataParallelTrainer:
    device, size = course.params.device or "cpu", workers.n_workers
    shares = [
        ray.put([each.divided(rank, size) for each in (course.train, course.check)]) for rank in range(size)
    ]
    nothing, params = (
        Share(np.zeros(1), 0, 0, np.zeros(0)),
        course.params.model_copy(update={"device": device}),
    )
    # As bytes, since the losses write to their arrays, and Ray's cannot be written.
    common = ray.put(cloudpickle.dumps(replace(course, train=nothing, check=nothing, params=params)))
    return _Trainer(
        _work,
        train_loop_config={
            "course": common,
            "shares": shares,
            "mailbox": mailbox,
            "n_threads": workers.n_threads,
        },
        scaling_config=ScalingConfig(
            num_workers=size,
            use_gpu=device.startswith("cuda"),
            resources_per_worker={"CPU": workers.n_threads},
            placement_strategy="SPREAD",
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            storage_path=folder,
            failure_config=FailureConfig(max_failures=N_RETRIES, controller_failure_limit=1),
        ),
    )


def _in_background(trainer: DataParallelTrainer) -> Future[Any]:
    """On the main thread, Ray Train would take over Ctrl-C, and the checkpoint would not be saved."""
    run = Future[Any]()

    def fit() -> None:
        try:
            run.set_result(trainer.fit())
        except BaseException as error:
            run.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return run


def _work(config: dict[str, Any]) -> None:
    context, mailbox = ray.train.get_context(), config["mailbox"]
    rank, name = context.get_world_rank(), broadcast_from_rank_zero(uuid.uuid4().hex)
    with suppress(RayActorError):  # the mailbox is gone, so nobody waits for this run
        progress, _ = pickle.loads(ray.get(mailbox.newer_than.remote(-1))[1])
        collective = Collective.on_ray(name, rank, context.get_world_size())
        train, check = ray.get(config["shares"][rank])
        course = replace(pickle.loads(ray.get(config["course"])), train=train, check=check)
        try:
            for progress in run_epochs(course, progress, config["n_threads"], collective.add):  # noqa: B020
                if rank == 0:
                    ray.get(mailbox.put.remote(pickle.dumps((progress, None))))
        except (RerankError, DivergedError) as refusal:  # which another try would only repeat
            ray.get(mailbox.put.remote(pickle.dumps((progress, refusal))))
