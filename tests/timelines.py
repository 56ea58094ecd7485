"""Builds a run's journals in a few lines, through the real writer and without torch.

    job = Job(tmp_path)
    trainer = job.trainer().iterates(workers=2).takes(5)
    trainer.workers[1].loads(sample=21, batch=5).crashes()
    trainer.loses(trainer.workers[1])
    assert job.cause().kind == "native-crash"

Every verb returns its process. `emit` writes any event or record and `set` any cell, so a new verb is a plain function.
"""

import json
import os
import signal
import time

from dltrace.diagnosis.verdict import diagnose
from dltrace.journal import catalog, cells, events, format, records
from dltrace.journal.frames import Frame
from dltrace.journal.names import Name
from dltrace.journal.writer import Writer
from dltrace.store.layout import NODE_FILE
from dltrace.timeline.linking import load_run

MIB, GIB = 1 << 20, 1 << 30
LONG_AGO = 1e9  # as the clock's offset, so that no process seems alive
TICK = 0.001
FAULTS = {signal.SIGSEGV: "Segmentation fault", signal.SIGBUS: "Bus error", signal.SIGABRT: "Aborted"}
CRASH_LINE, ERROR_LINE, DATASET_LINE, LOADER_LINE, LOOP_LINE, BACKWARD_LINE = 11, 12, 20, 30, 40, 42


def user(line, function="main"):
    return Frame("/home/me/train.py", line, function)


def library(path, function="call"):
    return Frame(f"/venv/lib/python3.11/site-packages/{path}", 100, function)


def resources(**changes):
    return events.Resources(20, 1024, 0, "pipe", 16 * GIB, 16 * GIB, 0, [])._replace(**changes)


def torch_error(name, message):
    """Such as torch's OutOfMemoryError."""
    return type(name, (RuntimeError,), {})(message)


class Journal:
    def __init__(self, job, role, pid=None):
        self.job, self.pid = job, pid or 1000 + len(job.journals)
        self.path = job.folder / Name(role, self.pid, 1).file_name()
        self.writer = Writer(role, str(self.path), LONG_AGO)
        self.writer.close()
        job.journals.append(self)

    def emit(self, kind, *fields, **named):
        """An event or a record, whose time is now."""
        entry = kind(self.job.wait(TICK), *fields, **named)
        (self.writer.record if catalog.KINDS[kind].codes else self.writer.emit)(entry)
        return self

    def set(self, **values):
        for name, value in values.items():
            self.writer.cells[getattr(cells, name.upper())] = value
        return self

    def count(self, name, amount=1):
        """Adds to a cell, and returns what it held before."""
        before = self.writer.cells[getattr(cells, name.upper())]
        self.set(**{name: before + amount})
        return int(before)

    def cut(self, size=None):
        """Shortens its file: by one byte of its last lane, unless told. Write nothing to it afterwards."""
        os.truncate(self.path, format.layout(self.writer.role).size - 1 if size is None else size)
        return self


class Process(Journal):
    status = None

    def fails(self, error, where="uncaught", stack=None, held=None, **known):
        """Records an exception as the agent does."""
        chain = [error, *filter(None, [error.__cause__ or error.__context__])]
        types = list(dict.fromkeys(base.__name__ for error in chain for base in type(error).__mro__[:-2]))
        errno = next((error.errno for error in chain if isinstance(error, OSError) and error.errno), None)
        details = known.pop("details", {})
        if chain[1:]:
            details["cause"] = f"{type(chain[1]).__name__}: {chain[1]}"
        described = type(error).__name__, str(error), stack or [user(ERROR_LINE)], types, errno, held or resources()
        return self.emit(events.Failure, where, *described, details=details, **known)

    def raises(self, error, **known):
        return self.fails(error, **known).emit(events.Ended, None).exits(1)

    def exits(self, status):
        self.status = status
        self.job.monitor.emit(events.ChildExit, self.pid, status)
        return self

    def writes(self, dump):
        with open(self.path, "a") as file:
            file.write(dump)
        return self

    def dumps(self, number=signal.SIGSEGV, stack=None):
        frames = "".join(f'  File "{f.file}", line {f.line} in {f.function}\n' for f in stack or [user(CRASH_LINE)])
        return self.writes(
            f"Fatal Python error: {FAULTS[number]}\n\nCurrent thread 0x01 (most recent call first):\n{frames}"
        )

    def crashes(self, number=signal.SIGSEGV, stack=None):
        return self.dumps(number, stack).exits(-number)

    def signals(self, other, number, stack):
        return self.emit(events.SignalSent, other.pid, int(number), stack)

    def stands_at(self, *stack, state="blocked"):
        self.job.monitor.emit(events.Stacks, self.pid, [events.Thread("MainThread", list(stack))], state, "", "py-spy")
        return self


class Worker(Process):
    def loads(self, sample, batch):
        return self.set(stage=cells.LOADING, sample=sample, batch=batch, fetch_since=self.job.now)

    def rehearses(self, suspect):
        """A throw-away copy of it, which has found this among the garbage."""
        rehearsal = Process(self.job, "rehearsal").emit(events.Started, self.pid)
        return rehearsal.emit(events.Garbage, 10, [suspect], "")


class Trainer(Process):
    def __init__(self, job, rank=None, world_size=1, parent=None, environment=None):
        super().__init__(job, "trainer")
        self.workers, self.epoch, self.batch, self.calls, self.history = [], 0, -1, {}, []
        self.loader = 0
        self.emit(events.Started, (parent or job.supervisor).pid, {}, environment or {})
        if rank is not None:
            self.emit(events.Distributed, rank, world_size, "gloo").emit(events.Group, 0, "default", [])

    def iterates(
        self, workers=0, start_method="fork", cuda=False, threads=(), iterable=False, ready=True, fingerprint=1
    ):
        """Begins an epoch of a new loader."""
        self.epoch, self.batch, self.workers = self.epoch + 1, -1, []
        self.loader = self.epoch
        settings, sites = {"start_method": start_method}, (user(LOADER_LINE), user(DATASET_LINE))
        self.emit(events.Loader, self.epoch, "Rows", iterable, 1000, 4, workers, settings, *sites, fingerprint)
        self.emit(events.EpochStart, self.epoch, self.epoch, 0, user(LOOP_LINE), True).set(wait_epoch=self.epoch)
        for number in range(workers):
            worker = Worker(self.job, "worker").emit(events.Started, self.pid)
            if start_method == "fork":
                self.emit(events.Fork, user(LOOP_LINE), list(threads), cuda, self.epoch, number)
            self.emit(events.WorkerSpawn, worker.pid, self.epoch, self.epoch, number)
            if ready:
                worker.emit(events.WorkerReady, number, self.pid).set(stage=cells.IDLE)
            self.workers.append(worker)
        return self

    def iterates_again(self):
        """Begins the next epoch of the first loader."""
        self.epoch, self.batch, self.loader = self.epoch + 1, -1, 1
        return self.emit(events.EpochStart, self.epoch, 1, self.epoch - 1, user(LOOP_LINE), True)

    def takes(self, batches=1, wait=0.0, work=0.01, backward=True):
        """Works through batches. With no loader, these are steps."""
        for _ in range(batches):
            self.batch += 1
            self.set(progress_since=self.job.wait(wait)).count("steps")
            self.count("waited", wait)
            self.emit(records.Step, self.loader, self.epoch, self.batch, wait, self.count("backwards", 0))
            self.count("loop_steps", not self.epoch)
            self.job.wait(work)
            if backward:
                self.backward()
            self.emit(records.Phases, self.loader, wait + work, wait, work / 2, work / 2, 0.0, 0.0)
        return self

    def backward(self):
        self.count("backwards")

        return self.calls_collective(records.GRADIENT_REDUCTION, BACKWARD_LINE) if self in self.job.ranks else self

    def calls_collective(self, operation, line, shape=None, peer=None, metric="", waits=False):
        call = (operation, "float32", shape, user(line), metric, peer)
        if repr(call) not in self.calls:
            self.calls[repr(call)] = len(self.calls) + 1
            self.emit(events.Call, len(self.calls), 0, *call)
        self.history.append((repr(call), self.epoch, self.batch))
        number = 1 if operation in records.POINT_TO_POINT else len(self.history)
        self.emit(records.Collective, self.calls[repr(call)], number, number, sum(shape or []), self.epoch, self.batch)
        self.set(collective_digest=hash(tuple(self.history)) % GIB)
        return self.set(collective_since=self.job.now, awaits_last=1) if waits else self

    def ends_epoch(self, reason="exhausted"):
        return self.emit(events.EpochEnd, self.epoch, reason, self.batch + 1, 0.0, self.count("backwards", 0))

    def waits(self):
        """For its next batch."""
        return self.set(wait_since=self.job.wait(TICK))

    def loses(self, worker):
        return self.raises(RuntimeError(f"DataLoader worker (pid {worker.pid}) exited unexpectedly"))

    def receives(self, error, sample=21, **known):
        """Its first worker raises over a sample, and the loader passes that on."""
        batch = self.batch + 1
        self.workers[0].fails(error, **{"where": "fetch", "sample": sample, "batch": batch} | known)
        return self.fails(error, "loader", batch=batch)

    def dies_of(self, error, **known):
        return self.receives(error, **known).raises(error)


class Job:
    def __init__(self, folder):
        self.folder = folder / "run" / "node"
        self.folder.mkdir(parents=True)
        (self.folder / NODE_FILE).write_text(json.dumps({"run_id": "run", "machine": "elsewhere"}))
        self.now, self.journals, self.ranks, self.has_ended = time.monotonic(), [], [], False
        self.supervisor, self.monitor = Journal(self, "supervisor"), Journal(self, "monitor")

    def wait(self, seconds):
        """Moves the job's clock, and returns the time. The real one dates each new journal, so it is never ahead."""
        self.now = max(self.now, time.monotonic()) + seconds
        return self.now

    def trainer(self, **options):
        return Trainer(self, **options)

    def world(self, size=2):
        """Ranks under DistributedDataParallel."""
        self.ranks = [Trainer(self, rank, size) for rank in range(size)]
        return self.ranks

    def samples_node(self, **changes):
        self.monitor.emit(
            records.NodeSample, *records.NodeSample(0, 8 * GIB, GIB, 16 * GIB, 16 * GIB, 0, 0)._replace(**changes)[1:]
        )
        return self

    def hangs(self, seconds=60):
        """It stands still until --on-hang abort ends it."""
        since = self.now
        self.wait(seconds)
        self.monitor.emit(events.Stall, since, "").emit(events.Aborted)
        return self._ends(-signal.SIGKILL)

    def _ends(self, status):
        """Whatever still runs ends with this status."""
        processes = [journal for journal in self.journals if isinstance(journal, (Trainer, Worker))]
        for process in (process for process in processes if process.status is None):
            if status == 0 and isinstance(process, Worker):
                process.set(stage=cells.ENDED)
            process.exits(status)
        self.supervisor.emit(
            events.Ended, next((p.status for p in processes if isinstance(p, Trainer) and p.status), 0)
        )
        self.monitor.emit(events.Ended, 0)
        self.has_ended = True
        return self

    def timeline(self):
        """Ends the job, if it has not ended."""
        if not self.has_ended:
            self._ends(0)
        return load_run([self.folder.parent])

    def diagnosis(self):
        diagnosis = diagnose(self.timeline())
        assert diagnosis.failed_checks == []
        return diagnosis

    def findings(self):
        return self.diagnosis().findings

    def cause(self):
        return self.findings()[0]


def said(finding):
    return " ".join([finding.summary, *finding.evidence, finding.fix])


def check(job, kind, confidence, mentions="", line=None, **fields):
    """Checks the job's first finding, and then that damage to a journal which it rests on lowers its confidence."""
    found = job.cause()
    assert (found.kind, found.confidence) == (kind, confidence), said(found)
    assert {name: getattr(found, name) for name in fields} == fields
    assert mentions in said(found)
    assert line is None or line in [place.line for place in found.places]
    if found.process:
        next(journal for journal in job.journals if journal.pid == found.process.pid).cut()
        damaged = job.diagnosis()
        assert "Cut short" in " ".join(damaged.gaps)
        assert damaged.findings[0].confidence in ("likely", "possible")[confidence != "proven" :]
    return found
