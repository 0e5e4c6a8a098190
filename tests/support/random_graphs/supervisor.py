"""Judges seeds in a child process, since a kernel may abort it or never return."""

import gc
import multiprocessing
import os

from tests.support.random_graphs.trial import Verdict, sound_passes

_PATIENCE_SECONDS = 120


def verdicts(judge, seeds):
    """One Verdict of `judge` for each seed, in order."""
    pending, context = list(seeds)[::-1], multiprocessing.get_context("spawn")
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(judge, pending[::-1], sender), daemon=True)
        child.start()
        sender.close()
        reference_ran = False
        try:
            while pending and (message := _next(receiver)) is not None:
                reference_ran = not isinstance(message, Verdict)
                if not reference_ran:
                    pending.pop()
                    yield message
        finally:
            child.kill()
            child.join()
        if pending:
            faults = [f"the process ended with status {child.exitcode}"] if reference_ran else []
            yield Verdict(pending.pop(), faults)


def _next(receiver):
    try:
        return receiver.recv() if receiver.poll(_PATIENCE_SECONDS) else None
    except EOFError:
        return None


def _work(judge, seeds, sender):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # LiteRT logs there.
    sound_passes()
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        try:
            sender.send(judge(seed, lambda: sender.send("the reference ran")))
        except Exception as error:
            sender.send(Verdict(seed, [f"the model cannot be built: {error!r}"]))
