"""Where one step ends and the next begins."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator

from tracer.core.budget import Budget
from tracer.core.calls import Plan, Step
from tracer.core.nodes import Site
from tracer.core.notes import Notes
from tracer.core.rows import RowBuffer
from tracer.core.threads import Threads

MAX_STEP_NODES = 100_000


class StepListener:
    """Hears from the step counter, once it has subscribed."""

    def begin_step(self, step: Step) -> None:
        """Forgets the last step."""

    def after_training(self, step: Step) -> None:
        """Comes after each backward pass and each update."""

    def end_step(self, step: Step) -> None:
        """Hands over what it held back. A flush calls this early, so it may come twice."""


class Steps:
    """The step counter. Adapters tell it of model calls, backward passes and updates, and it turns those into steps, by
    the rules in docs/reference/steps.md. It writes the `steps` table."""

    def __init__(self, rows: RowBuffer, notes: Notes, threads: Threads, budget: Budget) -> None:
        self.current: Step | None = None
        self.has_model = False
        """True once a model with parameters has been called. Other outermost calls then begin no steps."""
        self.train_steps = 0
        """How many of the steps that have ended trained."""
        self.has_many_optimizers = False
        self._quiet_steps = 0
        self._rows = rows
        self._notes = notes
        self._threads = threads
        self._budget = budget
        self._listeners: list[StepListener] = []
        self._optimizer: int | None = None
        self._lock = threading.RLock()
        self._by_hand = False
        self._last_entry: Site | None = None
        self._repeated_entry: Site | None = None
        """What the last two calls of a model were both of, if they were of the same part."""
        self._updates = 0
        self._reported_drops = 0
        self.last_event_ns = self._update_ended_ns = time.time_ns()
        self._update_began_ns: int | None = None
        """Set while an optimizer's `step` is running."""

    def subscribe(self, listener: StepListener) -> None:
        """Listeners are called in the order in which they have subscribed."""
        self._listeners.append(listener)

    def keep_quiet(self, steps: int) -> None:
        """So many more steps are sure to be passed over if they are like this one. No listener hears of them, since
        code that runs once a step finds the caches cold, and every line of it shows in a small model's time."""
        self._quiet_steps = steps

    def number(self) -> int:
        """That of the current step, or 0 before the first."""
        return self.current.number if self.current else 0

    def number_of_next_batch(self) -> int:
        """The step that a batch is for, if the program fetches it now."""
        step = self.current
        is_over = step is not None and (step.trained or (bool(step.entries) and not step.has_training_call))
        return self.number() + is_over

    @property
    def may_be_in_next_step(self) -> bool:
        """With no model in sight, a step begins only at its backward pass, so its forward pass may have run already."""
        step = self.current
        return step is not None and step.trained and not step.has_graph and not self._by_hand

    def abandon(self) -> None:
        """The next call of a model begins a step, although this one has had no backward pass."""
        if self.current:
            self.current.is_abandoned = True

    def note_model(self) -> None:
        self.has_model = True

    @contextlib.contextmanager
    def capturing(self, listeners: Iterable[StepListener]) -> Iterator[Step]:
        """Puts the program's steps aside. What happens meanwhile goes to one step that is never stored."""
        own, number = dict(vars(self)), self.current.number + 1 if self.current else 0
        vars(self).update(vars(Steps(RowBuffer(), self._notes, self._threads, Budget(self._notes))))
        self.has_model = own.pop("has_model")
        try:
            self.begin_by_hand(number)
            step = self.at_node()
            step.is_sampled, step.captured_values = True, []
            self._listeners += listeners
            yield step
        finally:
            self.settle(final=True)
            vars(self).update(own)
            self._threads.place.expect_step(self.number())

    @property
    def is_unseen(self) -> bool:
        """Whether only the calls of nodes have begun steps so far, so that none begins while nothing is traced."""
        step = self.current
        return not (self._by_hand or self.train_steps or (step and (step.trained or step.has_training_call)))

    @property
    def awaits_call(self) -> bool:
        """Whether a model's call, were it to come now, could begin a step or be its first."""
        if (step := self.current) is None:
            return True
        return not step.entries if self._by_hand else step.trained or not step.is_sure_to_train

    def at_node(self) -> Step:
        """The step for an outermost call that cannot begin one, such as a loss."""
        with self._lock:
            step = self.current or self._begin()
            if len(step.calls) >= MAX_STEP_NODES:
                self._notes.once(
                    "long step",
                    f"step {step.number} reached {MAX_STEP_NODES:,} nodes, so the tracer split it, and will split "
                    "later ones too. Mark each minibatch with tracer.step(), or run inference under no_grad or "
                    "in eval mode.",
                )
                step = self._begin()
            return step

    def at_model_call(self, entry: Site, *, training: bool, graph: bool, can_repeat: bool = False) -> Step:
        """The step for an outermost call of `entry`, which is a model or a part of one.

        A part that `can_repeat` (a shared activation) begins a step by its return only if it led the last one.
        """
        with self._lock:
            step = self._begin(training=training) if self.would_begin(entry, training) else self.at_node()
            if step.idle_since_ns and step.wait_ns is None:
                step.wait_ns = self._wait_ns(step.idle_since_ns, time.time_ns())
            if not can_repeat:
                self._repeated_entry = entry if entry is self._last_entry else None
                self._last_entry = entry
            if not (can_repeat and step.entries):
                step.entries.add(entry)
            if training:
                step.has_training_call, step.is_sure_to_train = True, step.is_sure_to_train or not can_repeat
            elif not (graph or can_repeat or step.is_sure_to_train):
                step.has_training_call = False  # that was a metric, after the last batch before a validation
            step.has_graph |= graph
            return step

    def _wait_ns(self, since_ns: int, now_ns: int) -> int:
        """An optimizer that calls a closure after a backward pass, as L-BFGS does, has worked since, and not waited."""
        if self._update_began_ns and since_ns != self._update_ended_ns:
            return max(self._update_began_ns - since_ns, 0)
        return now_ns - since_ns

    def begin_if_due(self, entry: Site, training: bool) -> None:
        """For a caller that must know what kind of step it has before it reports the call."""
        with self._lock:
            if self.would_begin(entry, training):
                self._begin(training=training)

    def pass_on(self, step: Step) -> bool:
        """`at_model_call` for the commonest of the quiet steps: `step` had one training call and one backward pass,
        and the same call has come again. Its object serves for the next step too. Returns whether it could."""
        with self._lock:
            if step is not self.current or self._by_hand or self._quiet_steps <= 0:
                return False
            if step.is_written or step.calls or step.loss_arrival:
                return False
            now_ns = max(time.time_ns(), step.start_ns)
            self._write(step, now_ns, self._threads.take_cost_ns(), 0)
            self._quiet_steps -= 1
            step.number += 1
            self._threads.place.begin_step(step.number)
            step.start_ns, step.wait_ns = now_ns, self._wait_ns(self.last_event_ns, now_ns)
            step.is_written = step.has_backward = False
            step.optimizers.clear()
            step.trains.clear()
            step.loss = step.loss_scale = None
            return True

    def at_call(self) -> Step:
        """Where one call is all of a step, as that of a compiled function is."""
        with self._lock:
            step = self.at_node() if self._by_hand else self._begin()
            step.is_one_call = not self._by_hand
            return step

    def at_replay(self, captured: Step) -> Step | None:
        """The step for a replay of what `captured` did. A replay that calls a model begins one."""
        with self._lock:
            if captured.entries:
                return self.at_call()
            return self.at_backward() if captured.has_backward else self.at_node() if captured.optimizers else None

    def after_replay(self, step: Step, captured: Step) -> None:
        with self._lock:
            step.entries |= captured.entries
            step.repeats |= captured.repeats
            step.has_graph |= captured.has_graph
            step.has_training_call |= captured.has_training_call
            step.has_backward |= captured.has_backward
            step.is_one_call &= not step.has_training_call  # its update may still be to come
            if captured.has_backward:
                self.after_backward()
            for optimizer in captured.optimizers:
                self.after_update(optimizer)

    def would_begin(self, entry: Site, training: bool = False) -> bool:
        if (step := self.current) is None:
            return True
        if self._by_hand or step.trained or step.has_training_call:
            return (step.trained or step.is_abandoned) and not self._by_hand
        return entry in step.entries or any(self._runs_again(other, entry, training) for other in step.entries)

    def _runs_again(self, earlier: Site, entry: Site, training: bool) -> bool:
        """True if a call of `entry` starts the model anew, after a call of `earlier` that did not train.

        One of the two may be a part of the other: PEFT generates through the base model, and validates through its
        wrapper. Yet a head may follow its model in one batch, and T5 generates through its encoder and then itself.
        """
        if _contains(earlier, entry):
            return training or (bool(entry.parameter_ids) and entry.parameter_ids[:1] == earlier.parameter_ids[:1])
        if _contains(entry, earlier):
            return training or earlier is self._repeated_entry or entry.parameter_ids == earlier.parameter_ids
        return False

    def at_graph_op(self) -> Step:
        """In a program that calls no model, an op that builds a graph stands for a model's call."""
        with self._lock:
            if self.current and self.current.trained and not self._by_hand:
                self._begin()
            step = self.at_node()
            step.has_graph = True
            return step

    def is_under_way(self) -> bool:
        """Whether code that runs now, outside any model, is sure to belong to the current step and not the next."""
        step = self.current
        return step is not None and (self._by_hand or (step.has_training_call and not step.trained))

    def at_backward(self) -> Step:
        with self._lock:
            step = self.current
            # With no model in sight (nothing is traced, or it is compiled), each backward pass is a minibatch.
            if step is None or self.may_be_in_next_step:
                step = self._begin(start_ns=self.last_event_ns)
            step.has_backward = True
            return step

    def after_quiet_backward(self) -> None:
        """`after_backward` for a step of which no listener needs to hear."""
        self.last_event_ns = time.time_ns()

    def after_backward(self) -> None:
        self.last_event_ns = time.time_ns()
        if self.current:
            self._after_training(self.current)

    def _after_training(self, step: Step) -> None:
        for listener in self._listeners:
            listener.after_training(step)

    def before_update(self) -> None:
        self._update_began_ns = time.time_ns()

    def after_update(self, optimizer: int) -> None:
        with self._lock:
            step = self.current
            if step is None or (optimizer in step.optimizers and not step.has_graph and not self._by_hand):
                step = self._begin(start_ns=self.last_event_ns)
            self.count_update(step, optimizer)
            self._after_training(step)

    def count_update(self, step: Step, optimizer: int) -> None:
        step.optimizers.add(optimizer)
        if optimizer != self._optimizer:
            self.has_many_optimizers, self._optimizer = self._optimizer is not None, optimizer
        self._updates += 1
        self.last_event_ns = self._update_ended_ns = time.time_ns()
        self._update_began_ns = None

    def count_earlier(self, calls: int, have_updated: bool) -> None:
        """For calls in steps that have ended, of which we learn only now that they trained."""
        self._updates += calls * have_updated
        self.train_steps += 0 if self._by_hand else calls

    def begin_by_hand(self, number: int | None) -> None:
        with self._lock:
            step, counted_by_itself = self.current, not self._by_hand
            self._by_hand = True
            if step and number == step.number and counted_by_itself:
                return
            if step and number is not None and number <= step.number:
                self._notes.once(
                    "step number",
                    f"tracer.step({number}) came after step {step.number}. Step numbers must rise, "
                    f"so this is step {step.number + 1}.",
                )
                number = None
            self._begin(number)

    def leave_out(self, step: Step) -> None:
        """For a step that has just begun, and that the program will not get to run. It gets no rows."""
        step.follow(Plan(), is_sampled=False)
        step.is_written = True

    def settle(self, final: bool) -> None:
        """Writes the current step's row early, unless its update is still to come."""
        with self._lock:
            step = self.current
            if step and (
                final or step.optimizers or step.is_one_call or not (step.has_backward or step.has_training_call)
            ):
                self._end(step, time.time_ns())

    def _begin(self, number: int | None = None, start_ns: int | None = None, training: bool = False) -> Step:
        thread = self._threads.current
        paused_ns = thread.program_ns()
        previous, began_unseen = self.current, start_ns is not None
        start_ns = max(start_ns or time.time_ns(), previous.start_ns if previous else 0)
        following, follows_training, is_quiet = 0, False, False
        if previous:
            following, follows_training = previous.number + 1, previous.trained
            is_quiet = (
                self._quiet_steps > 0
                and (training, follows_training) == (previous.began_training, previous.follows_training)
                and (number is None or number == following)
                and not (began_unseen or previous.is_written)
            )
            if is_quiet:
                self._write(previous, start_ns, self._threads.take_cost_ns(), 0)
            else:
                self._end(previous, start_ns)
            previous.calls, previous.producers = [], None
        self.current = step = Step(following if number is None else number, start_ns)
        thread.place.begin_step(step.number)
        step.began_unseen, step.began_training, step.follows_training = began_unseen, training, follows_training
        step.idle_since_ns = self.last_event_ns if follows_training and not began_unseen else None
        if is_quiet:
            self._quiet_steps -= 1
        else:
            for listener in self._listeners:
                listener.begin_step(step)
        thread.resume(paused_ns)
        return step

    def _end(self, step: Step, end_ns: int) -> None:
        for listener in self._listeners:
            listener.end_step(step)
        if not step.is_written:
            self._write(step, end_ns, *self._budget.account(step, end_ns - step.start_ns, self._threads.take_cost_ns()))

    def _write(self, step: Step, end_ns: int, overhead_ns: int, sender_ns: int) -> None:
        step.is_written = True
        dropped, trained = self._rows.dropped, step.trained
        row = {
            "step": step.number,
            "start_ns": step.start_ns,
            "duration_ns": end_ns - step.start_ns,
            "train_step": self.train_steps if trained else None,
            "updates": self._updates,
            "loss": step.loss,
            "loss_scale": step.loss_scale,
            "level": step.recorded_level,
            "dropped_rows": dropped - self._reported_drops,
            "skipped_tensors": step.skipped_tensors,
            "wait_ns": step.wait_ns,
            "overhead_ns": overhead_ns,
            "sender_ns": sender_ns,
            "kind": step.kind,
            "trains": ", ".join(step.trains) or None,
            "flops": step.flops,
        }
        if step.loss_arrival:
            step.loss_arrival.then(
                lambda _: self._rows.add("steps", row | dict(loss=step.loss, loss_scale=step.loss_scale))
            )
        else:
            self._rows.add("steps", row)
        self.train_steps += trained
        self._reported_drops = dropped


def _contains(whole: Site, part: Site) -> bool:
    return part.name.startswith(f"{whole.name}.")
