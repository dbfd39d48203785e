"""Real processes that share a new store, and end in different ways. Run by test_faults.py.

They are forked from this one, which has imported everything and opened no store.
"""

import multiprocessing
import os
import signal

import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

from lightning_robust.tracking.artifacts import log_text
from lightning_robust.tracking.logger import mlflow_logger, tracked
from tests.tracking.stores import Logs, trainer

WRITERS, STEPS = 8, 20
SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")


def write(number, barrier):
    barrier.wait()
    logger = mlflow_logger("crowd", run_name=str(number))
    with tracked(logger):
        for step in range(STEPS):
            logger.log_metrics({"value": number * 100 + step}, step)
        log_text(logger, str(number), "number.txt")


def be_interrupted(name, during):
    class Interrupted(Logs):
        def on_train_batch_end(self, *_):
            os.kill(os.getpid(), getattr(signal, name))

    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logger = mlflow_logger("signals", run_name=f"{name} {during}")
    if during == "fit":
        trainer(logger).fit(Logs())
        trainer(logger).fit(Interrupted())
    else:
        with tracked(logger):
            trainer(logger).fit(Logs())
            Interrupted().on_train_batch_end()


def together(context, target, arguments):
    processes = [context.Process(target=target, args=args) for args in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(WRITERS)
    together(fork, write, [(number, barrier) for number in range(WRITERS)])
    import torch._dynamo  # noqa: F401  (Each optimizer would import it again.)

    together(fork, be_interrupted, [(s, during) for s in SIGNALS for during in ("fit", "block")])
