"""One actor's process: python -m ringmill.actors NAME DESCRIPTORS. The supervisor starts it."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Protocol

import trio

from ringmill.actors.errors import StartupError
from ringmill.actors.ports import Ports
from ringmill.shm.compiled import announce_compiling
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.segment import Segment


class Actor(Protocol):
    """The scheduler, the executor or the detokenizer, once it is ready to run."""

    async def run(self) -> None: ...


def _exit_with_the_front() -> None:
    # Standard input is a pipe that only the front holds open, so it ends even if the front is killed.
    os.read(0, 1)
    os._exit(0)


def _prepare(
    name: str, segment: Segment, bells: dict[str, Doorbell], progress: Callable[[str], None]
) -> Actor:
    """Each process imports only its own actor, which keeps it small and its start quick."""
    ports = Ports(name, segment, bells, owns_loop=True)
    actor: Actor
    if name == "scheduler":
        from ringmill.actors.scheduler.actor import Scheduler

        actor = Scheduler(ports)
    elif name == "executor":
        from ringmill.actors.executor.actor import Executor

        actor = Executor(ports, progress)
    else:
        from ringmill.actors.detokenizer.actor import Detokenizer

        actor = Detokenizer(ports)
    ports.take_over_gc()
    return actor


def main() -> None:
    threading.Thread(target=_exit_with_the_front, daemon=True).start()
    name = sys.argv[1]
    descriptors = json.loads(sys.argv[2])
    os.set_inheritable(descriptors["reports"], False)
    with open(descriptors["reports"], "w") as reports:

        def report(kind: str, text: str = "") -> None:
            print(json.dumps([kind, text]), file=reports, flush=True)

        try:
            bells = {owner: Doorbell(*ends) for owner, ends in descriptors["bells"].items()}
            with announce_compiling(lambda text: report("progress", text)) as progress:
                actor = _prepare(name, Segment(descriptors["segment"]), bells, progress)
            for weight_file in descriptors["weight_files"]:
                os.close(weight_file)  # They have been loaded, and only the front need keep them.
            report("ready")
            trio.run(actor.run)
        except StartupError as error:
            report("refused", str(error))
        except MemoryError:
            report(
                "refused", f"The {name} ran out of memory. Use a smaller model or --kv-cache-memory-bytes."
            )
        except BaseException:
            report("crashed", traceback.format_exc())
    os._exit(1)


if __name__ == "__main__":
    main()
