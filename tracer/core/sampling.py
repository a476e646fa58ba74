"""Chooses the steps that are recorded, and makes each step's plan."""

from tracer.core.budget import FIRST_STEPS, Budget
from tracer.core.calls import Plan, Step
from tracer.core.features import Features
from tracer.core.gaps import Gaps
from tracer.core.nodes import Names
from tracer.core.notes import Notes
from tracer.core.place import CurrentPlace
from tracer.core.settings import STATISTICS, TENSORS
from tracer.core.steps import StepListener, Steps


class Sampler(StepListener):
    """Gives each step its `Plan` as it begins, from the settings, the budget and the step's number. When a setting
    changes in the middle of a step, that step gets a new plan at once."""

    def __init__(
        self,
        features: Features,
        steps: Steps,
        budget: Budget,
        gaps: Gaps,
        names: Names,
        notes: Notes,
        place: CurrentPlace,
    ) -> None:
        self.is_skipping = False
        """True if the current step is passed over, and nothing else wants its nodes."""
        self._features = features
        self._steps = steps
        self._budget = budget
        self._gaps = gaps
        self._names = names
        self._notes = notes
        self._place = place
        self._had_tensors = features.settings.level >= TENSORS
        self._unsampled_training = 0
        self._step_with_costs = -1
        features.subscribe(self.plan_again)
        self.plan_again()

    def plan_again(self) -> None:
        settings = self._features.settings
        has_tensors = settings.level >= TENSORS
        if has_tensors != self._had_tensors:  # full tensors are asked for in short windows
            self._budget.record_next(FIRST_STEPS if has_tensors else 0)
        self._had_tensors = has_tensors
        self._budget.set_share(settings.budget)
        self._steps.keep_quiet(0)
        if self._steps.current:
            self._plan(self._steps.current, self._steps.current.is_sampled)

    def count_costs(self, step: Step) -> None:
        """Has the rest of the step followed, because its inputs have shapes whose costs are not known yet."""
        self._step_with_costs = step.number
        self._plan(step, step.is_sampled)

    def begin_step(self, step: Step) -> None:
        features, steps, settings = self._features, self._steps, self._features.settings
        self._gaps.begin_step()
        # Validation shifts the numbers of the steps, in one run or on one rank, but not the count of those that train.
        count = steps.train_steps if step.began_training or step.follows_training else step.number
        count = count // settings.every if features.level or features.timing else 0  # any budget chooses 0
        kind = features.level, features.timing, features.checking, settings.nodes, step.began_training
        is_due = step.number % settings.every == 0
        # With several optimizers, as in a GAN, a model's gradients may come in the step after its call.
        self._plan(step, self._budget.choose(kind, count, is_due, in_pairs=steps.has_many_optimizers))
        if not self.is_skipping or features.wants_first_calls:
            steps.keep_quiet(0)
        elif settings.every > 1:
            steps.keep_quiet((-step.number - 1) % settings.every)
        else:
            steps.keep_quiet(self._budget.count_passed_after(count))
        if features.checking and settings.budget:
            self._notes.once(
                "checks and budget",
                f"checked mode looks at every step, whatever that costs: budget={settings.budget:g} limits only "
                "how many steps are recorded.",
            )

    def end_step(self, step: Step) -> None:
        """Says so if the settings leave nothing to record."""
        settings = self._features.settings
        if step.is_written:
            return
        if step.calls and (settings.include or settings.exclude) and not self._names.selects_any():
            choice = f"include={list(settings.include)} and exclude={list(settings.exclude)}"
            if not self._notes.has_said(topic := f"no node in {choice}"):  # the search for an example is slow
                example = self._names.example_for(settings.include or settings.exclude)
                self._notes.once(topic, f"{choice} leave no node to record. An example of a node's name is {example}.")
        if self._features.tracing and step.trained and settings.every > 1:
            self._unsampled_training = self._unsampled_training + 1 if step.number % settings.every else 0
            if self._unsampled_training > 10 * settings.every:
                self._notes.once(
                    "every misses training",
                    f"every={settings.every} falls only on steps that do not train, as the loop has several steps "
                    "in each iteration. Choose a prime number, or mark each iteration with tracer.step().",
                )

    def _plan(self, step: Step, is_sampled: bool) -> None:
        features = self._features
        histograms = bool(features.histograms) and step.number % features.histograms == 0
        level = max(features.level if is_sampled else 0, STATISTICS if histograms else 0)
        timing = features.timing and is_sampled
        costs = features.costs and step.number == self._step_with_costs
        reads = features.observing or level > 0
        needs_elements = features.observing or histograms or self._gaps.marks or features.is_capturing
        statistics_only = 0 < level < TENSORS and not needs_elements
        is_followed = reads or timing or costs or features.checking
        plan = Plan(level, timing, features.observing, reads, statistics_only, is_followed, histograms, costs)
        step.follow(plan, is_sampled)
        self._place.set_followed(is_followed)
        self.is_skipping = features.tracing and not is_followed and (features.wants_first_calls or not is_sampled)
