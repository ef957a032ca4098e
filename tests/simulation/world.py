"""One run: it sets a plan's processes going, strikes them with its faults, and waits until all is done."""

from functools import partial
from itertools import count
from random import Random
from types import SimpleNamespace

from celery_lockable import operations
from celery_lockable.settings import Settings
from celery_lockable.store import Store
from celery_lockable.store.keys import Keys
from tests.simulation import clients
from tests.simulation.backend import Backend
from tests.simulation.blocking import BlockingServer
from tests.simulation.broken import Broken
from tests.simulation.broker import Broker
from tests.simulation.checks import Checks
from tests.simulation.plan import LEASE, QUEUED_PERIOD, Plan
from tests.simulation.processes import Clock, Process
from tests.simulation.worker import Worker

_SETTINGS = Settings(lease=LEASE, queued_period=QUEUED_PERIOD, serial_queues=("serial",))
_KEYS = Keys("lockable")
#: No plan needs nearly so many seconds, or so many scripts.
_LONGEST_RUN, _MOST_SCRIPTS = 60, 4000


class World:
    make_plan, make_checks, make_worker = Plan, Checks, Worker

    def __init__(self, seed, redis, app):
        self.seed, self.redis, self.app, self.random, self.clock = seed, redis, app, Random(seed), Clock()
        self.plan, self.broker = self.make_plan(self.random), Broker(self)
        self.checks = self.make_checks(self)
        self.backend, self.blocking_code = Backend(self), []
        self.calls = {call.id: call for call in self.plan.calls}
        self.workers, self._clients, self._numbers = [], [], count()
        #: The process whose code runs now, and by channel or wake list who listens there.
        self.running, self.listeners = None, {}
        self.trace, self.scripts, self._planned, self._empty_since = [], 0, 0, None
        #: By operator: after how many more scripts it is killed.
        self._scripts_to_live = {}
        self._faults_end_at = self.plan.seconds + 1

    def store_for(self, renewer):
        return Store(BlockingServer(), renewer, _KEYS, _SETTINGS)

    def look(self, operation):
        """Run an operation that changes nothing. It takes no time, and meets no fault."""
        server = BlockingServer(lambda command: self.redis.run(command, self.clock.micros)[0])
        self.running = SimpleNamespace(store=Store(server, None, _KEYS, _SETTINGS))
        return operation(self.app)

    def new_token(self):
        return f"t{next(self._numbers)}"

    def latency(self):
        return 0.0002 + 0.004 * self.random.random() ** 4

    def seconds_to_redeliver(self):
        return 0.05

    def note(self, text):
        self.trace.append((self.clock.now, text))

    def strikes(self, fault, chance):
        chance = min(chance * self.plan.fault_rate, 0.8)
        return fault in self.plan.faults and self.clock.now < self._faults_end_at and self.random.random() < chance

    def fault(self, text, seconds=0):
        self.note(f"FAULT: {text}")
        self.checks.faults += 1
        self.checks.calm_since = max(self.checks.calm_since, self.clock.now + seconds)

    def execute(self, process, command):
        self.scripts += 1
        self.note(f"{process.name}: {command.script}")
        reply, events = self.redis.run(command, self.clock.micros)
        self.checks.after_script(process, command, reply, events)
        if process in self._scripts_to_live:
            self._scripts_to_live[process] -= 1
            if not self._scripts_to_live[process]:
                process.kill()
        for kind, channel, text in events:
            if kind == "news" and channel in self.listeners:
                listener, hear = self.listeners[channel]
                if self.strikes("wake-ups", 0.5):
                    self.fault(f"{listener.name} misses a wake-up")
                else:
                    listener.later(self.latency(), partial(hear, text))
        return reply

    def run(self):
        self.redis.empty(self.plan.batch)
        for queues, size in self.plan.workers:
            self._start_worker(queues, size)
        self._plan_clients()
        self._plan_faults()
        clock = self.clock
        while True:
            if clock.next_at > clock.now + 0.02:
                if self._is_over():
                    return self.checks.at_the_end(self.redis.lasting_keys())
                self.checks.before_a_wait(clock.next_at)
            if clock.now > _LONGEST_RUN or self.scripts > _MOST_SCRIPTS:
                raise Broken(f"it does not end. Redis has {list(self.checks.records.values())}")
            clock.step()

    def _is_over(self):
        busy = [it.name for it in self._clients if it.is_alive and it.unfinished]
        if self._planned or any(name.startswith("operator") for name in busy):
            return False
        # A failure may have paused a lane. An operator may have died, or Redis may have lost its command.
        for name in sorted(self.checks.paused):
            self._start_client("operator", clients.resume, name)
        for name in sorted(self.checks.overrides):
            self._start_client("operator", clients.reset_limit, name)
        is_at_work = any(it.unfinished or it.taker.has_reports for it in self.workers if it.is_alive)
        is_held = self.checks.paused or self.checks.overrides
        if busy or is_at_work or is_held or self.checks.records or not self.broker.is_empty:
            return False
        if "keep failed" in self.plan.features and self.look(operations.failed):
            self._replay_after_a_lull()
            return False
        # A limit's record may outlast its last call, until its timer is due.
        if not self._empty_since or self._empty_since < self.checks.last_change_at:
            self._empty_since = self.clock.now
        return len(self.redis.lasting_keys()) <= 1 or self.clock.now > self._empty_since + 2 * LEASE

    def _at(self, moment, action, *arguments):
        def act():
            self._planned -= 1
            action(*arguments)

        self._planned += 1
        self.clock.later(moment - self.clock.now, act)

    def _any_time(self):
        return self.random.uniform(0, self.plan.seconds + 0.5)

    def _start_worker(self, queues, size):
        self.workers.append(self.make_worker(self, f"worker{len(self.workers)}({','.join(queues)})", queues, size))
        self.clock.later(0.001, self.broker.deliver)

    def _start_client(self, role, work, *arguments):
        process = self.running = Process(self, f"{role}{len(self._clients)}")
        self._clients.append(process)
        self.note(f"{process.name} is to {work.__name__} {' '.join(map(str, arguments))}")
        process.run(work(process, *arguments))
        if self.strikes("kill", 0.1):
            self.clock.later(self.random.choice([0.0005, 0.002, 0.005, 0.1]), process.kill)
        elif self.strikes("freeze", 0.1):
            self.clock.later(self.latency(), partial(process.freeze, self.random.choice([0.3, LEASE + 1])))
        return process

    def _start_two_operators(self, *work):
        """They do the same, at once or one after the other. The first may be killed halfway."""
        first = self._start_client("operator", *work)
        if "killed operators" in self.plan.features:
            self._scripts_to_live[first] = self.random.randint(1, 10)
        if self.random.random() < 0.7:
            self._at(self.clock.now + self.random.choice([0, 0, 0.003, 0.2]), self._start_client, "operator", *work)

    def _replay_after_a_lull(self):
        """By then Redis has forgotten the rates. An operator may first set a limit, to go gently."""
        if "set limit" not in self.plan.features:
            return self._start_client("operator", clients.replay)
        self._at(self.clock.now + 2, self._start_client, "operator", clients.set_limit, *self.plan.new_values())
        return self._at(self.clock.now + 2.01, self._start_client, "operator", clients.replay)

    def on_failure(self, call):
        """A body has just failed. Operators may act at that instant, or once a few more have failed."""
        random = self.random
        moment = self.clock.now + random.choice([0, 0.001, 0.003, 0.01, 0.3, 1])
        if call.is_kept and random.random() < 0.6:
            self._at(moment, self._start_two_operators, clients.replay)
        if call.is_kept and random.random() < 0.05:
            self._at(moment, self._start_client, "operator", clients.discard, call.id)
        if call.pauses and random.random() < 0.1:
            self._at(moment, self._start_client, "operator", clients.cancel, call.id)
        if call.pauses and random.random() < 0.6:
            self._at(moment, self._start_client, "operator", clients.resume, call.lane)

    def _plan_clients(self):
        plan, random = self.plan, self.random

        def a_few(feature, most=3):
            return [self._any_time() for _ in range(random.randint(1, most) if feature in plan.features else 0)]

        for call in plan.calls:
            self._at(call.at + random.choice([0, 0.1]), self._start_client, "caller", clients.make_call, call)
        for moment in a_few("cancel"):
            self._at(moment, self._start_client, "operator", clients.cancel, random.choice(plan.calls).id)
        for moment in a_few("pause", 2):
            name = random.choice([*plan.lanes, *(forms[0].id for forms in plan.limits)])
            self._at(moment, self._start_client, "operator", clients.pause, name, random.choice([0.05, 0.5, 1.5]))
        for moment in a_few("purge", 2):
            self._at(moment, self._start_two_operators, clients.purge, plan.any_lane(), random.random() < 0.4)
        for moment in a_few("set limit"):
            self._at(moment, self._start_client, "operator", clients.set_limit, *plan.new_values())
        for moment, limits, seconds in plan.threads:
            self._at(moment, self._start_client, "thread", clients.use_limits, limits, seconds)
        for moment in a_few("plain tasks", 12):
            send = partial(self.broker.publish, b"", routing_key=random.choice(plan.queues), headers={})
            self._at(moment, send)

    def _plan_faults(self):
        faults, random = self.plan.faults, self.random
        for fault in sorted(faults & {"kill", "freeze", "restart", "reconnect"}):
            for _ in range(random.randint(1, 2)):
                self._at(self._any_time(), self._strike_a_worker, fault)
        if "dead fleet" in faults:
            self._at(self._any_time(), self._kill_fleet)
        if "lost writes" in faults:
            self._at(self._any_time(), self._begin_losing_writes)

    def _strike_a_worker(self, fault):
        if not (workers := [it for it in self.workers if it.is_alive and it.is_open]):
            return
        worker = self.random.choice(workers)
        if fault == "freeze":
            return worker.freeze(self.random.choice([0.3, 1.5, LEASE + 1]))
        if fault == "reconnect" and not worker.is_serial:
            return worker.post(partial(worker.on_the_loop, worker.reconnect))
        if fault == "kill" or worker.is_serial:
            return self.kill_and_replace(worker)
        worker.post(partial(worker.on_the_loop, worker.shut_down))
        self._replace(worker)

    def kill_and_replace(self, worker):
        worker.kill()
        self._replace(worker)

    def _replace(self, worker):
        self._at(self.clock.now + self.random.choice([0.05, 1]), self._start_worker, worker.queues, worker.size)

    def _kill_fleet(self):
        """It stays away for longer than any other queue's calls may stall."""
        for worker in [it for it in self.workers if it.is_alive and "b" in it.queues]:
            worker.kill()
            self._at(self.clock.now + 3 * LEASE, self._start_worker, worker.queues, worker.size)

    def _begin_losing_writes(self):
        is_total = self.random.random() < 0.3
        saved, on_loss = [] if is_total else self.redis.save(), self.checks.begin_losing_writes()

        def lose():
            self.fault(f"Redis loses {'all' if is_total else 'its last'} writes", self.plan.permit_lease or 0)
            self.redis.go_back_to(saved)
            on_loss(is_total=is_total)
            self.checks.has_lost_a_message = True  # a worker may have acknowledged it

        self.note("Redis's replica falls behind")
        self._at(self.clock.now + self.random.choice([0.01, 0.1, 0.5]), lose)

    def describe(self, lines=None):
        """The plan, and the last so many lines of the trace."""
        plan = self.plan
        head = [f"seed {self.seed}: {sorted(plan.features)}, faults {sorted(plan.faults)}, workers {plan.workers}"]
        head += [f"  {forms[-1]!r}" for forms in plan.limits]
        return "\n".join(head + [f"{at:8.4f} {text}" for at, text in self.trace[-lines if lines else 0 :]])
